"""Listing, verifying, adding and deleting the checkpoints of a run.

`checkpoints/step-N` is never half written or half deleted. A new checkpoint is written in a hidden draft folder and
renamed into place when complete, and an old checkpoint is renamed away before its files are deleted.
"""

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
# The name prefix of the temporary folders into which `choosing.py` hard-links a checkpoint's files. The links keep the
# files readable if the run deletes the checkpoint.
HELD = ".reading-"
_LONGEST_READ_SECONDS = 24 * 3600
# The names that shardfit writes in a checkpoint's folder. Anything else there belongs to the user.
_OF_A_CHECKPOINT = re.compile(r"rank\d+\.safetensors|checkpoint\.json|recipe\.yaml|start")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder and its manifest."""

    path: Path
    manifest: Manifest

    @classmethod
    def verified(cls, path: Path, on_progress: Callable[[], None] = lambda: None) -> "Checkpoint":
        """Open a checkpoint, and check the size and the CRC-32 of each tensor file. Raises `Damaged`."""
        checkpoint = cls(path, read_manifest(path))
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(partial(checkpoint._verify, on_progress=on_progress), checkpoint.manifest.files))
        return checkpoint

    def check_sizes(self) -> None:
        for name in self.manifest.files:
            self._verify(name, only_size=True)

    def _verify(self, name: str, only_size: bool = False, on_progress: Callable[[], None] = lambda: None) -> None:
        file = self.path / name
        entry = self.manifest.files[name]
        try:
            size = file.stat().st_size
            if size != entry.bytes:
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
    """The checkpoints of the run in the folder `run`."""

    run: Path

    @property
    def path(self) -> Path:
        return self.run / "checkpoints"

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step:08}"

    def draft(self, step: int, token: str) -> Path:
        """Return the path of the temporary folder in which the ranks write a step's checkpoint until it is complete.

        `token` is the random id of this job's `RunLock`, and makes the folder's name unique.
        """
        # The token keeps a later job from reusing this folder name. Reuse would be unsafe on NFS: this folder is later
        # renamed to checkpoints/step-N, and a client with a stale cache could still resolve the old name to that
        # finished checkpoint.
        return self._same_disk / f".checkpoint-{step}-{token}.new"

    @property
    def is_on_another_disk(self) -> bool:
        """Whether checkpoints/ is a symlink or a mount point, and so may be on another file system than the run."""
        return self.path.is_symlink() or self.path.is_mount()

    @property
    def _same_disk(self) -> Path:
        """The folder that holds checkpoints while they are being written or deleted.

        They are renamed into or out of checkpoints/, so this folder must be on the same file system as checkpoints/.
        """
        return self.path if self.is_on_another_disk else self.run

    @property
    def _bin(self) -> Path:
        return self._same_disk / ".checkpoint.old"

    @property
    def damaged(self) -> Path:
        return self._same_disk / "damaged"

    def by_step(self) -> dict[int, Path]:
        """Map each saved step to its checkpoint's folder, newest first."""
        named = [path for path in self.path.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
        return dict(sorted(((int(path.name.removeprefix("step-")), path) for path in named), reverse=True))

    def newest_whole(
        self, set_aside: bool, verified: Callable[[Path], Checkpoint] = Checkpoint.verified
    ) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None.

        Log a warning for each newer checkpoint that is damaged. If `set_aside` is true, also move it to damaged/.
        """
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
        """Return the total size in bytes of the tensor files in all checkpoints."""
        return sum(file.stat().st_size for file in self.path.glob("step-*/rank*.safetensors"))

    def adopt(self, draft: Path, manifest: Manifest, keep: int) -> None:
        """Turn the temporary folder `draft`, in which every rank has written its tensor file, into a checkpoint.

        Add recipe.yaml, checkpoint.json and start/ (the tokenizer and other files that the run began with) to `draft`,
        and move `draft` into checkpoints/. Then delete all checkpoints except the `keep` newest ones and the best one,
        if `manifest.best` names its step.
        """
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
        """Delete the temporary folders of interrupted saves, and any hard-linked checkpoint copy made over a day ago.

        A command such as `export` reads a checkpoint through a hard-linked copy. If the command is killed, the copy
        stays on disk.
        """
        held = [
            path for path in self.run.glob(f"{HELD}*") if time.time() - path.stat().st_mtime > _LONGEST_READ_SECONDS
        ]
        for leftover in (*self._same_disk.glob(".checkpoint*.new"), self._bin, *held):
            shutil.rmtree(leftover, ignore_errors=True)

    def empty(self) -> None:
        for path in self.by_step().values():
            self.delete(path)

    def own_files(self, path: Path) -> list[Path]:
        """List the files that shardfit wrote in a checkpoint's folder."""
        files = (file for file in path.rglob("*") if file.is_file())
        return [file for file in files if _OF_A_CHECKPOINT.fullmatch(file.relative_to(path).parts[0])]

    def delete(self, path: Path) -> None:
        """Delete a checkpoint. Any files that the user added to it are moved to a new folder in checkpoints/."""
        if others := [entry for entry in path.iterdir() if not _OF_A_CHECKPOINT.fullmatch(entry.name)]:
            kept = Path(tempfile.mkdtemp(prefix=f"from-{path.name}-", dir=self.path))
            for entry in others:
                entry.rename(kept / entry.name)
            log.info("The files that were added to %s are now in %s.", path, kept)
        # Move the checkpoint into a trash folder, and then delete the trash folder. The checkpoint gets a unique name
        # there, because the folder may still hold files of earlier checkpoints: NFS cannot remove a file that is open.
        self._bin.mkdir(exist_ok=True)
        path.rename(tempfile.mkdtemp(dir=self._bin))
        shutil.rmtree(self._bin, ignore_errors=True)
