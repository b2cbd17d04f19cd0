"""A step's logged MFU, against the FLOPs that PyTorch counts in plain transformers; and `--profile`."""

import gzip
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from launcher.hardware.catalogue import CPU_RANK
from tests.support import command, tiny
from tests.support.cases import slow_cases
from tests.support.outcomes import Case

LENGTH = 40
EVERY_TOKEN = {"sizes": ((LENGTH, range(LENGTH)),) * 4, "steps": 1}


@slow_cases(
    Case(2, "strategy=fsdp train.recompute=full", **EVERY_TOKEN),
    Case(2, "strategy=ring", method="lora", **EVERY_TOKEN),
    Case(2, "strategy=fsdp strategy.expert_parallel=2", "mixtral", **EVERY_TOKEN),
)
def test_mfu_counts_the_models_own_flops_on_any_layout(outcome):
    (line,), model = outcome.metrics, outcome.start()
    model.enable_input_require_grads()
    with FlopCounterMode(display=False) as counter:
        for document in outcome.steps()[0]:
            model(torch.tensor([document["input_ids"]])).logits.sum().backward()
    by_operator = counter.get_flop_counts()["Global"]
    # Eager attention's batched matmuls also compute the scores that the causal mask hides.
    expected = counter.get_total_flops() - by_operator[torch.ops.aten.bmm] * (LENGTH - 1) / (2 * LENGTH)
    counted = line["mfu"] * line["seconds"] * 2 * CPU_RANK.single_flops
    # The adapter's own gradients are left out, which in so narrow a model are some hundredths.
    assert counted == pytest.approx(expected, rel=0.08 if outcome.adapter else 0.01)


@pytest.mark.slow
def test_profile_writes_a_trace_of_one_step_from_each_rank(tmp_path):
    model, data = (
        tiny.save_model(tmp_path / "model", "llama"),
        tiny.write_jsonl(tmp_path / "d.jsonl", tiny.documents(9, 8)),
    )
    job = [
        f"model.name={model}",
        f"data.path={data}",
        "data.packing=false",
        "train.steps=4",
        f"output.dir={tmp_path}/run",
    ]
    finished = command.run("train", *job, "--cpu-ranks", 2, "--profile")
    assert finished.returncode == 0, finished.stderr
    assert "MFU" in finished.stderr
    traces = sorted((tmp_path / "run" / "profile").iterdir())
    assert [trace.name for trace in traces] == ["step-3-rank-0.json.gz", "step-3-rank-1.json.gz"]
    names = [event.get("name", "") for event in json.loads(gzip.decompress(traces[1].read_bytes()))["traceEvents"]]
    assert sum(name.startswith("Optimizer.step") for name in names) == 1
