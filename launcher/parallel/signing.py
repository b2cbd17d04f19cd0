"""Signed pickles, for messages between processes.

Unpickling runs code, so every pickle that crosses a socket is signed with a key that only this job's processes have.
The launcher hands the key to the ranks that it starts. Processes started by srun or torchrun read the key from a file:
see `launch/job_key.py`.
"""

import hmac
import os
import pickle
import secrets
from typing import Any

from launcher.errors import RunFailed

KEY_VARIABLE = "SHARDFIT_JOB_KEY"
_SIGNATURE_BYTES = 32
# torch's TCPStore drops a connection that sends a value of more than 8 MiB.
_PART_BYTES = 4 * 2**20
_key = secrets.token_hex(32)


def job_key() -> str:
    return os.environ.get(KEY_VARIABLE) or _key


def use_job_key(key: str) -> None:
    global _key
    _key = key


def signed(value: Any) -> bytes:
    content = pickle.dumps(value)
    return _signature(content) + content


def verified(message: bytes) -> Any:
    """Verify a message's signature, and then unpickle the message.

    `message` must be the result of `signed`, called in any process of this job.
    """
    signature, content = message[:_SIGNATURE_BYTES], message[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, _signature(content)):
        raise RunFailed(
            "a message to this job was not signed by one of its processes, so it was not read. Another job may be "
            f"using its port: set MASTER_PORT to a free one. If you set {KEY_VARIABLE}, it must be alike on all nodes."
        )
    return pickle.loads(content)


def store_value(store: Any, key: str, value: Any) -> None:
    """Put a signed value of any size in a job's key-value store. `key` appears only once the whole value is there."""
    message = signed(value)
    starts = range(_PART_BYTES, len(message), _PART_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/part {number}", message[start : start + _PART_BYTES])
    store.set(key, len(starts).to_bytes(4) + message[:_PART_BYTES])


def stored_value(store: Any, key: str) -> Any:
    """Read the value that `store_value` put under `key`."""
    first = store.get(key)
    others = (store.get(f"{key}/part {number}") for number in range(int.from_bytes(first[:4])))
    return verified(b"".join([first[4:], *others]))


def _signature(content: bytes) -> bytes:
    return hmac.digest(job_key().encode(), content, "sha256")
