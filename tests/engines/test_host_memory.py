"""What offloading keeps in host memory, against the plan."""

import platform

import pytest
import torch

from launcher.hardware.allocator import pinned_bytes, prefer_expandable_segments
from launcher.model.memory.offloading import HostOffload
from tests.support import tiny
from tests.support.cases import slow_cases
from tests.support.outcomes import Case
from tests.support.planning import answer

# DeepSpeed is asked to pin what it pins on a GPU.
PINNING = f"strategy=zero3 strategy.config={tiny.SHAPES.parents[1] / 'tests/support/zero3_pinned.json'}"
LLAMA = ["model.name=meta-llama/Llama-3.1-8B", "method=full"]


def planned_for_offload(outcome):
    """One rank's host memory in the plan for two H100s, beyond what it has without offload."""
    job = [f"model.name={outcome.model}", f"data.max_length={max(outcome.case.sizes)}", "train.batch_size=2"]
    job += [f"method={outcome.case.method}", "optimizer.name=sgd", "train.micro_batch_size=1"]
    job += [word for word in outcome.case.overrides.split() if not word.startswith("strategy.config")]
    offloaded, plain = (answer(None, [*job, *more], gpus="2xH100") for more in ([], ["strategy.offload=none"]))
    return (offloaded.host_bytes - plain.host_bytes) / 2


@slow_cases(
    *(
        Case(
            2,
            f"strategy=fsdp strategy.offload={kind}",
            "wide",
            batch_size=2,
            steps=4,
            probe="watched",
            device="simulated",
        )
        for kind in ("activations", "optimizer")
    )
)
def test_the_buffers_pinned_for_rows_of_many_lengths_are_the_planned_ones(outcome):
    assert outcome.metrics
    planned = planned_for_offload(outcome)
    for seen in outcome.probed:
        assert sum(map(pinned_bytes, seen["buffers"])) == pytest.approx(planned, rel=0.01)


@slow_cases(
    Case(
        2,
        f"{PINNING} strategy.offload=optimizer train.precision=bf16 optimizer.name=lion",
        "wide",
        steps=1,
        probe="pinned_by_deepspeed",
    )
)
def test_the_buffers_that_deepspeed_pins_are_the_planned_ones(outcome):
    assert outcome.metrics
    state = 4 * outcome.json("plan.json")["trainable_parameters"] / 2
    for sizes in outcome.probed:
        assert sum(map(pinned_bytes, sizes)) + state == pytest.approx(planned_for_offload(outcome), rel=0.01)


def test_zero3_offload_of_llama_8b_is_planned_at_what_deepspeeds_buffers_come_to():
    """By DeepSpeed's source: 8 bytes of state, and three pinned fp32 copies that are each rounded up."""
    plan = answer(None, [*LLAMA, "strategy=zero3", "strategy.offload=optimizer"], gpus="2xH100")
    plain = answer(None, [*LLAMA, "strategy=zero3", "strategy.offload=none"], gpus="2xH200")
    assert (plan.host_bytes - plain.host_bytes) / 2**30 == pytest.approx(164, rel=0.03)


def test_a_buffer_too_small_or_of_another_type_is_replaced():
    offload = HostOffload(torch.device("cpu"), largest_input=8)
    for tensor, elements in [(torch.ones(3), 8), (torch.ones(20), 20), (torch.ones(3).half(), 8)]:
        buffer = offload.take_buffer(tensor)
        assert (buffer.dtype, len(buffer), offload.spare_buffers) == (tensor.dtype, elements, [])
        offload.spare_buffers.append(buffer)


@pytest.mark.parametrize(("release", "expands"), [("6.8.0-generic", True), ("6.6.87.2-microsoft-standard-WSL2", False)])
def test_expandable_segments_are_left_off_under_wsl(monkeypatch, release, expands):
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr("os.environ", environment := {})
    prefer_expandable_segments()
    assert bool(environment) == expands
