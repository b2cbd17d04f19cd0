"""A run's checkpoints. A folder gets its name there only once it is whole, and loses it before it is deleted."""

import logging
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from launcher.errors import BadInput, RunFailed
from launcher.runs.checkpoints.manifest import NAME, Damaged, Manifest, read_manifest
from launcher.runs.checkpoints.storage import SavedTensors, checksum
from launcher.runs.start import Start
from launcher.utils.disk import replace_file, sync

log = logging.getLogger(__name__)

_READERS = 16
# How the folders begin in which `choosing.py` holds a checkpoint while it is read.
HELD = ".reading-"
_LONGEST_READ_SECONDS = 24 * 3600
_OF_A_CHECKPOINT = re.compile(r"rank\d+\.safetensors|checkpoint\.json|recipe\.yaml|start")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def verified(cls, path: Path, on_progress: Callable[[], None] = lambda: None) -> "Checkpoint":
        """Open a checkpoint and check every file of it. Raises `Damaged`."""
        checkpoint = cls(path, read_manifest(path))
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(partial(checkpoint._verify, on_progress=on_progress), checkpoint.manifest.files))
        return checkpoint

    def check_sizes(self) -> None:
        for name in self.manifest.files:
            self._verify(name, only_size=True)

    def _verify(self, name: str, only_size: bool = False, on_progress: Callable[[], None] = lambda: None) -> None:
        file, entry = self.path / name, self.manifest.files[name]
        try:
            if (size := file.stat().st_size) != entry.bytes:
                raise Damaged(f"{name} has {size:,} of its {entry.bytes:,} bytes")
            if not only_size and checksum(file, on_progress=on_progress) != entry.crc32:
                raise Damaged(f"{name} has changed since it was written")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except OSError as error:
            raise BadInput(f"cannot read {file}: {error.strerror}.") from None

    def tensors(self, stored_key: Callable[[str], str] = str) -> SavedTensors:
        return SavedTensors((self.path / name for name in self.manifest.files), stored_key)


@dataclass(frozen=True)
class CheckpointStore:
    run: Path

    @property
    def path(self) -> Path:
        return self.run / "checkpoints"

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step:08}"

    def best_kept(self, evaluations: dict[int, float]) -> int | None:
        """Find the step with the least of these losses that still has its checkpoint."""
        return min(sorted(evaluations.keys() & self.by_step().keys()), key=evaluations.__getitem__, default=None)

    def draft(self, step: int, token: str) -> Path:
        """Name a new folder to save into. To an NFS client, a name used before may still mean the renamed folder."""
        return self._same_disk / f".checkpoint-{step}-{token}.new"

    @property
    def is_on_another_disk(self) -> bool:
        """Whether checkpoints/ is a link or a mount point, and so may be."""
        return self.path.is_symlink() or self.path.is_mount()

    @property
    def _same_disk(self) -> Path:
        """The folder for what is renamed into checkpoints/ or out of it."""
        return self.path if self.is_on_another_disk else self.run

    @property
    def _bin(self) -> Path:
        return self._same_disk / ".checkpoint.old"

    @property
    def damaged(self) -> Path:
        return self._same_disk / "damaged"

    def by_step(self) -> dict[int, Path]:
        """List the checkpoints by their step, the newest first."""
        named = [path for path in self.path.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
        return dict(sorted(((int(path.name.removeprefix("step-")), path) for path in named), reverse=True))

    def newest_whole(
        self, set_aside: bool, verified: Callable[[Path], Checkpoint] = Checkpoint.verified
    ) -> Checkpoint | None:
        """Find the newest whole checkpoint. A damaged one gets a warning, and with `set_aside` is moved away."""
        for step, path in self.by_step().items():
            try:
                checkpoint = verified(path)
                if checkpoint.manifest.step != step:
                    raise Damaged(f"it holds step {checkpoint.manifest.step}")
                return checkpoint
            except Damaged as damage:
                moved = f" It is now in {self._set_aside(path)}." if set_aside else ""
                log.warning("%s cannot be used, because %s.%s", path, damage, moved)
        return None

    def _set_aside(self, path: Path) -> Path:
        self.damaged.mkdir(exist_ok=True)
        return path.rename(Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=self.damaged)))

    def held_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.glob("step-*/rank*.safetensors"))

    def adopt(self, draft: Path, manifest: Manifest, keep: int) -> None:
        """Make a checkpoint of `draft`, where each rank has written its file. Delete the oldest, but not the best."""
        try:
            Checkpoint(draft, manifest).check_sizes()
        except Damaged as damage:
            raise RunFailed(
                f"step {manifest.step} was not saved: in {draft}, {damage}. The last checkpoint is kept."
            ) from None
        shutil.copyfile(self.run / "recipe.yaml", draft / "recipe.yaml")
        sync(draft / "recipe.yaml")
        Start.within(self.run).link_into(draft)
        replace_file(draft / NAME, manifest.model_dump_json(indent=1) + "\n")
        sync(draft)
        self.path.mkdir(exist_ok=True)
        draft.rename(self.of_step(manifest.step))
        sync(self.path)
        for step, old in list(self.by_step().items())[keep:]:
            if step != manifest.best:
                self.delete(old)

    def clear_up(self) -> None:
        """Delete what a save that was cut off has left, and what a reader that was killed long ago held on to."""
        held = [
            path for path in self.run.glob(f"{HELD}*") if time.time() - path.stat().st_mtime > _LONGEST_READ_SECONDS
        ]
        for leftover in (*self._same_disk.glob(".checkpoint*.new"), self._bin, *held):
            shutil.rmtree(leftover, ignore_errors=True)

    def empty(self) -> None:
        for path in self.by_step().values():
            self.delete(path)

    def own_files(self, path: Path) -> list[Path]:
        files = (file for file in path.rglob("*") if file.is_file())
        return [file for file in files if _OF_A_CHECKPOINT.fullmatch(file.relative_to(path).parts[0])]

    def delete(self, path: Path) -> None:
        """Delete a checkpoint. Whatever the user has put into its folder moves to one beside it."""
        if others := [entry for entry in path.iterdir() if not _OF_A_CHECKPOINT.fullmatch(entry.name)]:
            kept = Path(tempfile.mkdtemp(prefix=f"from-{path.name}-", dir=self.path))
            for entry in others:
                entry.rename(kept / entry.name)
            log.info("The files that were added to %s are now in %s.", path, kept)
        # Under a name of its own, since NFS cannot remove a file that `export` still has open.
        self._bin.mkdir(exist_ok=True)
        path.rename(tempfile.mkdtemp(dir=self._bin))
        shutil.rmtree(self._bin, ignore_errors=True)
