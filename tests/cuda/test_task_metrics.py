"""Generating replies between steps on stand-in cards, in jobs whose peak is in that phase."""

import pytest

from launcher.planning.engines.memory import FRAGMENTATION
from tests.cuda.jobs import Job
from tests.support import tiny
from tests.support.cases import in_whole_matrix
from tests.support.tokenizer import chat

pytestmark = pytest.mark.slow

NEW_TOKENS = 6


def asking(card, count, model, overrides):
    return Job(card, count, model, f"{overrides} train.recompute=full", length=1024)


@pytest.mark.parametrize(
    ("job", "memory_limit"),
    [
        pytest.param(asking("A100", 2, "llama", "strategy=fsdp method=lora"), "4.8GiB", id="fsdp-streamed"),
        *in_whole_matrix(
            pytest.param(asking("H100", 1, "llama", "strategy=ddp method=lora"), None, id="ddp"),
            pytest.param(asking("T4", 1, "llama", "method=qlora"), None, id="qlora-fp16"),
            pytest.param(asking("A100", 2, "llama", "strategy=zero3 method=lora"), None, id="zero3"),
            pytest.param(asking("A100", 2, "llama", "strategy=pipeline method=lora"), None, id="pipeline"),
            pytest.param(asking("A100", 1, "llama", "strategy=fsdp strategy.offload=all"), None, id="offload"),
            pytest.param(asking("H100", 2, "mixture", "strategy=fsdp strategy.expert_parallel=2"), None, id="experts"),
            pytest.param(asking("H100", 1, "hybrid", "method=lora"), None, id="hybrid"),
        ),
    ],
)
def test_a_round_takes_the_memory_that_was_planned(job, memory_limit, hollow, tmp_path):
    # With streamed layers, one rank gets a prompt fewer than the other.
    rows = [chat(f"{number:03}" + "?" * 950, "Yes.") for number in range(16 * job.count - bool(memory_limit))]
    settings = [f"data.eval_path={tiny.write_jsonl(tmp_path / 'questions.jsonl', rows)}", "train.eval_every=3"]
    settings += ["train.metrics=contains", f"train.max_new_tokens={NEW_TOKENS}"]
    settings += [f"--memory-limit={memory_limit}"] if memory_limit else []
    trained = job.train(hollow(job.model, has_tokenizer=True), tmp_path, *settings)

    sampling, devices = trained.plan["sampling"], trained.plan["devices"]
    trained.assert_nccl_matches()
    assert sampling["needed_bytes"] == max(device["peak_bytes"] + device["overhead_bytes"] for device in devices)
    assert (sampling["resident_layers"] < sampling["layers"]) == bool(memory_limit)
    assert [line["is_cut"] for line in tiny.read_jsonl(trained.run / "replies" / "step-4.jsonl")] == [True] * len(rows)
    assert 0.9 <= max(trained.memory_over_plan()) <= 1.03
    for device, reserved in zip(devices, trained.memory_over_plan("reserved"), strict=True):
        assert reserved * device["peak_bytes"] <= (1 + FRAGMENTATION) * device["peak_bytes"] + device["cached_bytes"]
