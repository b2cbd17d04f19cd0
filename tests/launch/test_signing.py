"""Nothing from a socket is unpickled unless a process of the job signed it, and one node listens only on loopback."""

import ast
import ipaddress
import json
import pickle
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import launcher
from launcher.launch import job_key
from launcher.launch.local import LOOPBACK, host_store
from launcher.launch.relay import answer_event
from launcher.parallel import signing
from tests.support import tiny
from tests.support.fork_server import warm_starts


class Touching:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_a_value_larger_than_the_stores_limit_arrives_whole():
    store, value = host_store(LOOPBACK, 0), bytes(range(256)) * 40_000
    signing.store_value(store, "large", value)
    assert signing.stored_value(store, "large") == value


def test_a_value_that_the_job_did_not_sign_is_not_unpickled(tmp_path, monkeypatch):
    store, value = dist.HashStore(), Touching(tmp_path / "ran")
    with monkeypatch.context() as other_job:
        other_job.setattr(signing, "_key", "another job's")
        foreign = signing.signed(value)
    for message in (pickle.dumps(value), bytes(32) + pickle.dumps(value), foreign):
        store.set("event", message)
        with pytest.raises(launcher.RunFailed, match="was not signed"):
            answer_event(store, print)
    assert not value.file.exists()
    signing.verified(signing.signed(value))
    assert value.file.exists()


def test_only_the_signing_module_and_readers_of_local_files_can_unpickle():
    unpickling = {"loads", "load", "all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"}
    found = {
        file.name
        for file in Path(launcher.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in unpickling
        if ast.unparse(node.value) in ("pickle", "dist", "dcp", "torch")
    }
    assert found == {"signing.py", "rank_main.py", "files.py"}


def test_a_key_is_taken_only_from_a_private_file_that_is_named_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(job_key, "VISIBLE_SECONDS", 0.1)
    files = [tmp_path / name for name in ("notes", f".shardfit-key-{'0' * 32}", f".shardfit-key-{'1' * 32}")]
    for file, mode in zip(files, (0o600, 0o644, 0o600), strict=True):
        file.write_text(json.dumps(mode))
        file.chmod(mode)
    assert job_key._read_key(list(map(str, files[:2]))) is None
    assert job_key._read_key(list(map(str, files))) == json.dumps(0o600)


@pytest.mark.slow
def test_a_job_on_one_node_listens_only_on_loopback(tmp_path, monkeypatch):
    if others := sorted(psutil.net_if_addrs().keys() - {"lo"}):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", others[0])
    addresses = []

    def look(_):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            addresses.extend(one.laddr.ip for one in process.net_connections("tcp") if one.status == "LISTEN")

    model, data = (
        tiny.save_model(tmp_path / "model", "llama"),
        tiny.write_jsonl(tmp_path / "a.jsonl", tiny.documents(9, 9)),
    )
    with warm_starts():
        launcher.train(
            None, [f"model.name={model}", f"data.path={data}", "data.packing=false"], cpu_ranks=2, on_step=look
        )
    assert len(addresses) >= 3 and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
