"""Knowing local files by all of their bytes. A large file is read once, and then remembered by its size and times."""

import hashlib
import re
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from launcher.errors import BadInput, Stopped
from launcher.utils import model_files, signals
from launcher.utils.places import cache_folder

_SHA256 = re.compile("[0-9a-f]{64}")
_READERS = 8
_BLOCK_BYTES = 2**22
# A smaller file is as quick to read as its entry in the cache.
_REMEMBERED_FROM_BYTES = 2**20
# Some file systems keep times to 2 s, so a file younger than that can change again and keep its time.
_SETTLED_SECONDS = 2


def base_digest(folder: Path) -> str:
    """Identify a whole model as an adapter's base: by its weights and config, whatever its tokenizer."""
    return _digest_of_all(folder, model_files.weights_and_config(folder))


def content_digest(path: Path) -> str:
    """Identify a file, or the model or adapter in a folder with its tokenizer. Other files there do not count."""
    if not path.is_dir():
        return file_digest(path)[:32]
    if model_files.is_adapter_folder(path):
        return adapter_digest(path)
    files = [*model_files.weights_and_config(path), *model_files.code_files(path), *model_files.text_files(path)]
    return _digest_of_all(path, files)


def adapter_digest(folder: Path) -> str:
    return _digest_of_all(folder, [*model_files.adapter_files(folder), *model_files.text_files(folder)])


def _digest_of_all(folder: Path, files: Iterable[Path]) -> str:
    files = list(files)
    with ThreadPoolExecutor(_READERS) as pool:
        digests = list(pool.map(file_digest, files))
    lines = [f"{digest} {file.relative_to(folder)}\n" for digest, file in zip(digests, files, strict=True)]
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:32]


def file_digest(file: Path) -> str:
    """Give a file's SHA-256."""
    real = file.resolve()
    if real.parent.name == "blobs" and _SHA256.fullmatch(real.name):  # The Hub's cache names a large file by it.
        return real.name
    try:
        status = real.stat()
        if status.st_size < _REMEMBERED_FROM_BYTES:
            return _sha256(real)
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        entry = cache_folder() / "digests" / hashlib.sha256(bytes(real)).hexdigest()[:32]
        with suppress(OSError, ValueError):
            remembered_stamp, _, digest = entry.read_text().rpartition(" ")
            if remembered_stamp == stamp and _SHA256.fullmatch(digest):
                return digest
        is_settled = abs(time.time() - status.st_ctime) > _SETTLED_SECONDS
        digest = _sha256(real)
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}.") from None
    if is_settled:
        _remember(entry, f"{stamp} {digest}")
    return digest


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
            if number := signals.received():  # This is a thread, which a signal does not interrupt.
                raise Stopped(number.name)
    return digest.hexdigest()


def _remember(entry: Path, text: str) -> None:
    with suppress(OSError):  # Then the file is read again next time.
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as draft:
            draft.write(text)
        Path(draft.name).replace(entry)
