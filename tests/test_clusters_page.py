"""The torchrun commands of docs/clusters.md, run as two CPU nodes on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

import launcher
from tests.support import command, tiny
from tests.support.cases import ROOT
from tests.support.tokenizer import chat
from tests.support.tutorials import blocks


@contextmanager
def two_nodes(script, folder, variables):
    """Start a page's command on two nodes. `variables` gives the scheduler's environment for a node's rank."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = script.strip().replace("29500", str(port)).replace("/shared", str(folder))
    script = script.replace("node gpu", "node 1").replace("node=gpu", "node=1") + " --cpu-ranks 1"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shared = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "SHARDFIT_JOB_KEY": "0123456789abcdef" * 4}
    with ExitStack() as stack:
        nodes = []
        for rank in range(2):
            log = stack.enter_context((folder / f"node-{rank}.log").open("w"))
            node = subprocess.Popen(["bash", "-c", script], cwd=folder, env=shared | variables(rank), stderr=log)
            stack.enter_context(node)
            stack.callback(node.terminate)
            nodes.append(node)
        yield nodes


@pytest.mark.slow
@pytest.mark.whole_matrix
def test_a_job_that_one_nodes_sigterm_stops_is_saved_and_resumes(chat_model, tmp_path):
    sky, kubernetes = blocks("clusters.md", "yaml")
    tiny.write_jsonl(tmp_path / "chats.jsonl", [chat(f"say {n}", str(n)) for n in range(8)])
    recipe = {"model.name": str(chat_model), "data.path": "chats.jsonl", "data.packing": False, "train.batch_size": 2}
    (tmp_path / "mine.yaml").write_text(yaml.dump(recipe | {"train.steps": 100_000}))
    run = tmp_path / "runs" / "tune"

    def from_skypilot(rank):
        return {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": str(rank), "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.1"}

    with two_nodes(yaml.safe_load(sky)["run"].removeprefix(". ~/env/bin/activate"), tmp_path, from_skypilot) as nodes:
        command.wait_until((run / "metrics.jsonl").exists)
        nodes[1].send_signal(signal.SIGTERM)
        assert [node.wait(120) for node in nodes] == [1, 1]
    (stopped,) = launcher.list_runs(run)
    assert (stopped["state"], stopped["reason"]) == ("stopped", "by SIGTERM")

    _, job = yaml.safe_load_all(kubernetes)
    script = " ".join(job["spec"]["template"]["spec"]["containers"][0]["command"])
    script = script.replace("$(JOB_COMPLETION_INDEX)", "$JOB_COMPLETION_INDEX").replace("tune-0.tune", "127.0.0.1")
    script = f"exec {script} train.steps={stopped['step'] + 2}"
    with two_nodes(script, tmp_path, lambda rank: {"JOB_COMPLETION_INDEX": str(rank)}) as nodes:
        assert [node.wait(300) for node in nodes] == [0, 0]
    assert f"Resuming after step {stopped['step']} " in (tmp_path / "node-0.log").read_text()
    assert launcher.list_runs(run)[0]["state"] == "done"
