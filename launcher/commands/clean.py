"""`shardfit clean`: deleting a finished run's checkpoints, and the earlier versions of its model/ folder.

An earlier version is kept in a folder such as model-step-100/.
"""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.model.result_record import ResultRecord, read_result_record
from launcher.runs.dependents import runs_that_need
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock
from launcher.runs.record import earlier_results
from launcher.utils import model_files
from launcher.utils.digests import file_digest

log = logging.getLogger(__name__)


def clean_run(path: Path, is_dry_run: bool) -> dict[str, Any]:
    folder = RunFolder(path)
    if not (path / "run.json").is_file():
        raise BadInput(f"{path} is not a run folder. `shardfit runs` lists the runs.")
    with RunLock() as lock:
        lock.acquire(path)
        _check_result_is_whole(folder)
        store = folder.checkpoints
        checkpoints = list(store.by_step().values())
        damaged = sorted(store.damaged.glob("step-*"))
        results = {
            result: _files_we_wrote(result)
            for result in earlier_results(path)
            if not result.is_symlink() and not _is_in_use(result)
        }
        files = [file for checkpoint in (*checkpoints, *damaged) for file in store.own_files(checkpoint)]
        freed = _freed_bytes([*files, *(file for written in results.values() for file in written)])
        if not is_dry_run:
            store.clear_up()
            for checkpoint in (*checkpoints, *damaged):
                store.delete(checkpoint)
            for result, written in results.items():
                _delete_result(result, written)
    removed = [*checkpoints, *damaged, *(result for result, written in results.items() if written)]
    return {"version": 1, "ok": True, "run": str(path), "freed_bytes": freed, "removed": list(map(str, removed))}


def _check_result_is_whole(folder: RunFolder) -> None:
    """Raise an error unless the run is finished and its model/ folder is complete.

    Otherwise the checkpoints that `clean` deletes could be the only copy of the trained weights.
    """
    run = folder.record() or {}
    if not run["finished"]:
        raise BadInput(
            f"the run in {folder.path} is not finished, so it needs its checkpoints. Finish it with `shardfit train "
            f"{folder.path}`, or delete the folder."
        )
    record = read_result_record(folder.model)
    weights = {name: size for name, size in record.files.items() if name.endswith(".safetensors")} if record else {}
    is_whole = all(
        (folder.model / name).is_file() and (folder.model / name).stat().st_size == size
        for name, size in weights.items()
    )
    if not is_whole or not any(folder.model.glob("*.safetensors")):
        raise BadInput(
            f"{folder.model} is gone or incomplete, so the checkpoints are all that is left of this run. Export it, "
            "and then delete the folder."
        )


def _is_in_use(result: Path) -> bool:
    if runs := runs_that_need(result):
        log.info("%s is kept, since %s needs it.", result, runs[0])
    return bool(runs)


def _files_we_wrote(result: Path) -> list[Path]:
    """List the files that shardfit wrote in the model folder `result`, except those that the user has since edited."""
    if record := read_result_record(result):
        files = [file for file in result.rglob("*") if file.is_file() and not file.is_symlink()]
        return [*(file for file in files if _is_as_written(file, result, record)), result / ResultRecord.FILE]
    if not model_files.is_adapter_folder(result) and not (result / model_files.CONFIG).is_file():
        return []
    weights = [*model_files.weights_and_config(result), *model_files.adapter_files(result)]
    return [*weights, *result.glob("model.safetensors.index.json"), *model_files.text_files(result)]


def _is_as_written(file: Path, result: Path, record: ResultRecord) -> bool:
    name = str(file.relative_to(result))
    has_same_size = record.files.get(name) == file.stat().st_size
    return has_same_size and (name not in record.digests or file_digest(file).startswith(record.digests[name]))


def _delete_result(result: Path, files: list[Path]) -> None:
    for file in files:
        file.unlink()
    for folder in sorted({result, *(file.parent for file in files)}, reverse=True):
        with suppress(OSError):
            folder.rmdir()
    if files and result.exists():
        log.info("%s still has the files that were edited or added there.", result)


def _freed_bytes(files: Iterable[Path]) -> int:
    """Add up the bytes that deleting `files` frees. A file with a hard link elsewhere frees nothing."""
    statuses = [file.lstat() for file in files]
    links = Counter((status.st_dev, status.st_ino) for status in statuses)
    freed = {}
    for status in statuses:
        inode = status.st_dev, status.st_ino
        if links[inode] == status.st_nlink:
            freed[inode] = status.st_size
    return sum(freed.values())
