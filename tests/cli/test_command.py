import json
import os
import pty
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import command, reference, tiny
from tests.support.cases import ROOT
from tests.support.fork_server import warm_starts
from tests.support.tokenizer import chat

pytestmark = pytest.mark.slow


@pytest.fixture
def job(chat_model, tmp_path):
    data = tiny.write_jsonl(tmp_path / "chat.jsonl", [chat(f"say {n}", str(n) * n) for n in range(1, 9)])
    settings = ["data.packing=false", "train.batch_size=3", f"output.dir={tmp_path / 'run'}"]
    return ["train", f"model.name={chat_model}", f"data.path={data}", *settings]


def test_a_run_from_start_to_finish_and_again(job, tmp_path):
    (tmp_path / "launcher.py").write_text("raise SystemExit('the user has a launcher.py too')")
    words = [*job, "strategy=fsdp", "data.eval_fraction=0.25", "data.hold_out=by_seed", "--cpu-ranks", 2]
    first = command.run(*words, program=[command.SHARDFIT], cwd=tmp_path)
    run = tmp_path / "run"
    assert (first.returncode, first.stdout) == (0, f"{run}\n"), first.stderr
    lines = first.stderr.splitlines()
    assert len(lines) == len(set(lines))
    assert [line.split()[1] for line in lines if line.startswith("step ")] == ["1/2", "2/2"]
    assert "\x1b" not in first.stderr
    assert {"recipe.yaml", "plan.json", "metrics.jsonl", "audit.json", "model"} <= {path.name for path in run.iterdir()}
    metrics = tiny.read_jsonl(run / "metrics.jsonl")
    assert set(metrics[1]) == {"step", "loss", "grad_norm", "lr", "tokens", "targets", "seconds", "mfu", "eval_loss"}
    assert AutoTokenizer.from_pretrained(run / "model").chat_template

    again = command.run("train", run / "recipe.yaml", f"output.dir={run}", "--cpu-ranks", 1, "--json")
    assert (again.returncode, json.loads(again.stdout)["run"]) == (0, str(run))
    assert tiny.read_jsonl(run / "metrics.jsonl") == metrics


def test_a_sweep_runs_in_turn_and_goes_on_after_a_refusal(job, tmp_path):
    swept = command.run(*job, "strategy=ring", "strategy.context_parallel=2,1", "-m", "--cpu-ranks", 1, "--json")
    refused, trained = json.loads(swept.stdout)["runs"]
    assert (swept.returncode, refused["refusal"]["code"]) == (3, "devices")
    assert trained["run"] == str(tmp_path / "run" / "strategy.context_parallel=1")
    assert "1 of 2 did not succeed: strategy.context_parallel=2" in swept.stderr


def test_a_terminal_gets_one_bar(job):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with warm_starts():
        process = subprocess.Popen([*command.MODULE, *job, "--cpu-ranks", "2"], stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # How a terminal says that the program has closed it.
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 0
    (bar,) = [line for line in shown.decode().split("\n") if "━" in line]
    assert all(part in bar.split("\r")[-2] for part in ("3/3", "loss", "tokens/s", "MiB", "left"))


def test_bad_input_and_refusals_are_short_and_have_their_exit_codes(job):
    misspelt = command.run(*job, "train.stepz=1")
    assert (misspelt.returncode, misspelt.stdout, misspelt.stderr.count("\n")) == (2, "", 1)
    no_gpu = command.run(*job, "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (no_gpu.returncode, json.loads(no_gpu.stdout)["refusal"]["code"]) == (3, "devices")
    assert "--cpu-ranks" in no_gpu.stderr
    assert "Traceback" not in no_gpu.stderr


def test_two_torchrun_nodes_with_their_own_caches_form_one_job(chat_model, tmp_path):
    documents = tiny.documents(30, 11, 25)
    data = tiny.write_jsonl(tmp_path / "data.jsonl", documents)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    nodes = [
        command.start(
            *("--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}", "--no-python"),
            *(*command.MODULE, "train", f"model.name={chat_model}", f"data.path={data}", "strategy=ring"),
            *("train.batch_size=3", f"output.dir={tmp_path / 'run'}", "--cpu-ranks", 1),
            program=command.TORCHRUN,
            env={"SHARDFIT_CACHE": str(tmp_path / f"cache{node}")},
        )
        for node in (0, 1)
    ]
    outputs = [node.communicate(timeout=200) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert [out for out, _ in outputs] == [f"{tmp_path / 'run'}\n", ""]
    (line,) = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert line["loss"] == pytest.approx(reference.mean_loss(reference.load(chat_model), documents).item(), abs=1e-5)


def test_a_refusal_under_torchrun_is_shown_once(job):
    arguments = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "launcher", *job)
    finished = command.run(*arguments, "--cpu-ranks", 3, program=command.TORCHRUN)
    assert finished.returncode != 0
    assert finished.stderr.count("Refused (idle-gpu)") == 1


def test_a_row_of_65536_tokens_trains_on_two_ranks(tmp_path):
    shape = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = tiny.save_model(tmp_path / "model", "llama", **shape)
    documents = tiny.documents((65536, range(65536)))
    data = tiny.write_jsonl(tmp_path / "data.jsonl", documents)
    settings = ["train.batch_size=1", "method=full", f"output.dir={tmp_path / 'run'}"]
    finished = command.run(
        "train",
        "long-context-64k",
        "strategy=ring",
        f"model.name={model}",
        f"data.path={data}",
        *settings,
        "--cpu-ranks",
        2,
    )
    assert finished.returncode == 0, finished.stderr
    with torch.no_grad():
        expected = reference.mean_loss(reference.load(model, attn_implementation="sdpa"), documents).item()
    assert tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, abs=1e-5)
    ranks = json.loads((tmp_path / "run" / "audit.json").read_text())["ranks"]
    assert [rank["tokens"] for rank in ranks] == [32768, 32768]
    assert all(rank["peak_bytes"] < 32768**2 for rank in ranks)  # Less than a mask of one byte per pair.


@pytest.mark.whole_matrix  # The tutorial trains from an installed wheel.
def test_installed_from_git_it_trains_elsewhere_with_its_bundled_recipe(chat_model, tmp_path):
    source, target, elsewhere = tmp_path / "source", tmp_path / "installed", tmp_path / "elsewhere"
    for name in ("launcher", "recipes"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "snapshot"]):
        subprocess.run(["git", *step], cwd=source, check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, f"git+{source.as_uri()}"]
    subprocess.run(pip, check=True, capture_output=True)
    shutil.rmtree(source)
    elsewhere.mkdir()
    finished = command.run(
        *("train", "quickstart", f"model.name={chat_model}", "train.steps=2", "--cpu-ranks", 2),
        program=[target / "bin" / "shardfit"],
        env={"PYTHONPATH": str(target), "SHARDFIT_RUNS": ""},
        cwd=elsewhere,
    )
    assert finished.returncode == 0, finished.stderr
    assert str(target / "launcher" / "bundled" / "samples" / "chat.jsonl") in finished.stderr
    (run,) = (elsewhere / "runs").iterdir()
    assert reference.trainable(reference.load(chat_model, run / "model"))
