"""What `shardfit plan` said before, for as long as nothing has changed that it was made from. This needs no torch."""

import glob
import hashlib
import json
import logging
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import Refusal, ShardfitError
from launcher.hardware import nvml
from launcher.hardware.host import free_bytes, usable_host_bytes
from launcher.places import bundled_folder, cache_folder, runs_folder
from launcher.recipe.schema import Recipe

log = logging.getLogger("launcher")

# A model's branch on the hub may move, and only asking the hub would tell.
_LIFETIME_SECONDS = 3600
_VARIABLES = ("SHARDFIT_", "HF_", "CUDA_", "NVIDIA_", "TRITON_", "SLURM_", "XDG_", "LD_")
# Free host memory never stands still, so it counts in steps of this ratio.
_HOST_MEMORY_STEP = 1.02
_MOST_FILES = 20_000
# A full disk, and a hub that cannot be reached, may be mended without any file here changing.
_PASSING_TROUBLES = ("Warning: the job needs", "since the tokenizer is not at hand")

# A plan as text, and as JSON.
Answer = tuple[str, dict[str, Any]]


class _Refused(ShardfitError):
    """A refusal as it was given before."""

    exit_code = Refusal.exit_code

    def __init__(self, text: str, content: dict[str, Any]) -> None:
        super().__init__(text)
        self._content = content

    def describe(self) -> str:
        return str(self)

    def as_json(self) -> dict[str, Any]:
        return self._content


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.levelno, record.getMessage()))


def remembered(recipe: Recipe, flags: dict[str, Any], make: Callable[[], Answer]) -> Answer:
    """Give the answer of `make`, or raise its refusal, from the cache if that has it."""
    inputs = _digest(list(_inputs(recipe, flags)))
    if stored := _read(_file(inputs, recipe), is_real=not flags["gpus"]):
        for level, message in stored["messages"]:
            log.log(level, "%s", message)
        if not stored["json"]["ok"]:
            raise _Refused(stored["text"], stored["json"])
        return stored["text"], stored["json"]
    log.addHandler(recorder := _Recorder())
    try:
        answer = make()
    except Refusal as refusal:
        _write(_file(inputs, recipe), (refusal.describe(), refusal.as_json()), recorder.messages)
        raise
    finally:
        log.removeHandler(recorder)
    _write(_file(inputs, recipe), answer, recorder.messages)
    return answer


def _inputs(recipe: Recipe, flags: dict[str, Any]) -> Iterator[Any]:
    """Yield all that a plan depends on, but for what planning itself may download."""
    yield recipe.model_dump(mode="json"), flags, runs_folder()
    yield sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    # Installing a package changes its folder.
    yield [_stamp(Path(folder)) for folder in sys.path if folder and Path(folder) != Path.cwd()]
    yield _stamps(Path(__file__).parent.parent, "*.py"), _stamps(bundled_folder())
    data, named = recipe.data, [recipe.data.chat_template, recipe.strategy.config, recipe.strategy.device_map]
    for path in [
        *(source.path for source in data.sources(data.path) + data.sources(data.eval_path)),
        *named,
        *_models(recipe),
    ]:
        if isinstance(path, str) and path.startswith("/"):
            matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))  # noqa: PTH110, PTH207
            yield [_stamps(Path(match)) for match in matches]
    if not flags["gpus"]:
        yield round(math.log(usable_host_bytes()[0], _HOST_MEMORY_STEP))
        try:
            yield nvml.list_gpus() if flags["cpu_ranks"] is None else None
        except nvml.NoDriver:  # CUDA may work all the same, and only torch could ask it.
            yield time.time()


def _models(recipe: Recipe) -> list[str]:
    return list(filter(None, [recipe.model.name, recipe.model.adapter, recipe.objective.reference]))


def _file(inputs: str, recipe: Recipe) -> Path:
    from huggingface_hub import constants

    folders = [f"models--{name.replace('/', '--')}" for name in _models(recipe) if not name.startswith("/")]
    fetched = [Path(constants.HF_HUB_CACHE, folder, part) for folder in folders for part in ("snapshots", "refs")]
    names = [sorted((str(file), _stamp(file)[1]) for file in folder.rglob("*") if file.is_file()) for folder in fetched]
    return cache_folder() / "plans" / f"{_digest([inputs, names])}.json"


def _stamps(path: Path, pattern: str = "*") -> list[Any]:
    stamps = [_stamp(path)] if not os.path.isdir(path) else []  # noqa: PTH112 (Path raises for too long a name)
    for folder, _, names in os.walk(path, followlinks=True):
        stamps += [
            _stamp(file) for name in names if (file := Path(folder, name)).match(pattern) and file.suffix != ".pyc"
        ]
        if len(stamps) > _MOST_FILES:
            return [time.time()]
    return sorted(stamps)


def _stamp(path: Path) -> tuple[Any, ...]:
    try:
        status = path.stat()
    except OSError:
        return str(path), 0
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _read(file: Path, is_real: bool) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_bytes())
        is_fresh = 0 <= time.time() - stored["made"] < _LIFETIME_SECONDS
        uses = stored["json"].get("disk", []) if is_real else []
        has_room = all(free_bytes(Path(use["path"])) >= stored["json"]["disk_bytes"] for use in uses)
        if is_fresh and has_room and not any(note in stored["text"] for note in _PASSING_TROUBLES):
            return dict(stored)
    return None


def _write(file: Path, answer: Answer, messages: list[tuple[int, str]]) -> None:
    with suppress(OSError):  # A plan is as good without a cache.
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump({"made": time.time(), "text": answer[0], "json": answer[1], "messages": messages}, draft)
        Path(draft.name).replace(file)
        for old in file.parent.iterdir():
            if time.time() - old.stat().st_mtime > _LIFETIME_SECONDS:
                old.unlink()
