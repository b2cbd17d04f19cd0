"""What follows a run on the stand-in: resuming, `evaluate`, `generate`, a profile, and `doctor`."""

import gzip
import json

import pytest

from launcher.kernels.triton_check import TRITON_NEEDS
from tests.cuda.jobs import STEPS, Job, Trained
from tests.cuda.stand_in.logs import mismatched_nccl_calls
from tests.cuda.stand_in.machine import Machine
from tests.support import tiny

pytestmark = pytest.mark.slow


def succeeded(finished):
    assert finished.process.returncode == 0, finished.process.stderr[-4000:]
    return finished


def decoded(machine, run):
    """Generate, and check that nothing is built from the second decoded token on. Returns the command."""
    finished = succeeded(machine.run("generate", run, "What now?", "--max-new-tokens", 8))
    tokens = finished.log("launcher").spans("token")
    assert len(tokens) == 8
    assert [kernel for token in tokens[2:] for kernel in token.of_kind("compile")] == []
    return finished


def test_a_run_resumes_on_other_cards_and_is_then_evaluated_and_answers(hollow, tmp_path):
    model, first = hollow("llama", has_tokenizer=True), Job("A100", 2, "llama", "strategy=fsdp")
    first.train(model, tmp_path, "train.steps=2", saves=True)

    second = Job("H100", 1, "llama", "strategy=ddp")
    machine = second.machine(tmp_path / "second")
    arguments = [*second.arguments(model, tmp_path), f"train.steps={2 + STEPS}", "--profile"]
    resumed = Trained(second, succeeded(machine.run("train", *arguments)), tmp_path / "run")
    assert len(resumed.logs[0].spans("step")) == STEPS
    assert 0.97 <= resumed.memory_over_plan()[0] <= 1.03
    with gzip.open(resumed.run / "profile" / "step-5-rank-0.json.gz") as file:
        assert "shardfit::cross_entropy" in {event.get("name") for event in json.load(file)["traceEvents"]}

    evaluation = ["evaluate", resumed.run, f"data.path={tmp_path / 'data.jsonl'}", "train.precision=fp16"]
    scored = succeeded(Machine(tmp_path / "third", "T4", 2).run(*evaluation))
    assert mismatched_nccl_calls([scored.log(0), scored.log(1)]) == []
    assert ["cudnn"] not in decoded(machine, resumed.run).log("launcher").of_kind("launch")


@pytest.mark.parametrize(
    ("job", "card"),
    [(Job("H100", 1, "hybrid", "", length=256), "H100"), (Job("B200", 1, "mixture", "method=qlora", length=256), "T4")],
    ids=str,
)
def test_hybrids_and_mixtures_answer_without_a_compiler_too(job, card, hollow, tmp_path):
    run = job.train(hollow(job.model, has_tokenizer=True), tmp_path, saves=True).run
    with_compiler = decoded(job.machine(tmp_path / "with"), run)
    without = decoded(Machine(tmp_path / "without", card, has_compiler=False), run)
    if job.model == "hybrid":
        launched = [{words[0] for words in one.log("launcher").of_kind("launch")} for one in (with_compiler, without)]
        assert [any("gated_delta_rule" in kernel for kernel in some) for some in launched] == [True, False]
        assert TRITON_NEEDS in " ".join(without.process.stderr.split())


@pytest.mark.parametrize(
    ("memory_limit", "placement", "cards"),
    [
        ("24GiB", "2 copies, each on one GPU", {0: [["0"]], 1: [["1"]]}),
        ("3.6GiB", "one copy, spread over 2 GPUs", {"launcher": [["0"], ["1"]]}),
    ],
    ids=["copies", "spread"],
)
def test_prompts_are_answered_in_batches_on_every_card(memory_limit, placement, cards, hollow, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Why? " * count} for count in range(1, 9)])
    words = [hollow("llama", has_tokenizer=True), "--file", rows, "--to", tmp_path / "replies.jsonl"]
    words += ["--max-new-tokens", 6, "--memory-limit", memory_limit]
    finished = succeeded(Machine(tmp_path, "RTX4090", 2).run("generate", *words))
    assert f"{placement}, 8 at a time" in " ".join(finished.process.stderr.split())
    assert len(tiny.read_jsonl(tmp_path / "replies.jsonl")) == 8
    for process, used in cards.items():
        log = finished.log(process)
        assert log.of_kind("context") == used
        # The prompts take one or two forward passes, and each later token takes one for the whole batch.
        assert len(log.spans("token")) in (6, 7) and not log.of_kind("nccl")


def test_doctor_builds_every_fused_kernel(tmp_path):
    said = succeeded(Machine(tmp_path, "RTX4090").run("doctor")).process
    assert "experts' matmul by triton" in " ".join(said.stdout.split())
    assert "does not run" not in said.stderr
