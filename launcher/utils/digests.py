"""Content digests of local files and models. A large file's digest is cached, keyed by its size and timestamps."""

import hashlib
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from launcher.errors import BadInput, Stopped
from launcher.utils import model_files, signals
from launcher.utils.disk import drafted_file
from launcher.utils.places import cache_folder

_SHA256 = re.compile("[0-9a-f]{64}")
_READERS = 8
_BLOCK_BYTES = 2**22
# The digest of a file below this size in bytes is not cached, because hashing it is as quick as reading the cache.
_MIN_CACHED_BYTES = 2**20
# The digest of a file that changed within this many seconds is not cached. Some file systems round timestamps to 2 s,
# so such a file could change again and keep the same timestamp.
SETTLED_SECONDS = 2


def base_digest(folder: Path) -> str:
    """Return the digest that identifies a base model. It covers the weights and the config, but not the tokenizer."""
    return _digest_of_all(folder, model_files.weights_and_config(folder))


def content_digest(path: Path) -> str:
    """Return a digest of the content of a file, or of a folder that holds a model or an adapter.

    For a folder, the digest covers the weights, the config and the tokenizer. Unrelated files are ignored.
    """
    if not path.is_dir():
        return file_digest(path)[:32]
    if model_files.is_adapter_folder(path):
        return adapter_digest(path)
    files = [*model_files.weights_and_config(path), *model_files.code_files(path), *model_files.text_files(path)]
    return _digest_of_all(path, files)


def adapter_digest(folder: Path) -> str:
    """Return the digest of an adapter's weights, config and tokenizer files."""
    return _digest_of_all(folder, [*model_files.adapter_files(folder), *model_files.text_files(folder)])


def _digest_of_all(folder: Path, files: Iterable[Path]) -> str:
    files = list(files)
    with ThreadPoolExecutor(_READERS) as pool:
        digests = list(pool.map(file_digest, files))
    lines = [f"{digest} {file.relative_to(folder)}\n" for digest, file in zip(digests, files, strict=True)]
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:32]


def file_digest(file: Path) -> str:
    """Return a file's SHA-256, from the cache if the file is large and unchanged."""
    real = file.resolve()
    # The Hugging Face cache names each large file by its SHA-256, so such a file need not be hashed.
    if real.parent.name == "blobs" and _SHA256.fullmatch(real.name):
        return real.name
    try:
        status = real.stat()
        if status.st_size < _MIN_CACHED_BYTES:
            return _sha256(real)
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        entry = cache_folder() / "digests" / hashlib.sha256(bytes(real)).hexdigest()[:32]
        with suppress(OSError, ValueError):
            cached_stamp, _, digest = entry.read_text().rpartition(" ")
            if cached_stamp == stamp and _SHA256.fullmatch(digest):
                return digest
        is_settled = abs(time.time() - status.st_ctime) > SETTLED_SECONDS
        digest = _sha256(real)
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}.") from None
    if is_settled:
        _write_cache_entry(entry, f"{stamp} {digest}")
    return digest


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
            if number := signals.received():  # Signals do not interrupt worker threads, so poll for them.
                raise Stopped(number.name)
    return digest.hexdigest()


def _write_cache_entry(entry: Path, text: str) -> None:
    with suppress(OSError):  # Ignore a failed write. The file will just be hashed again next time.
        entry.parent.mkdir(parents=True, exist_ok=True)
        with drafted_file(entry, is_durable=False) as draft:
            draft.write_text(text)
