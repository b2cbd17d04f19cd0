"""`pytest -m gpu`: real runs on however many cards there are."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.cases import slow_cases
from tests.support.outcomes import Case

pytestmark = pytest.mark.gpu
# The tiny models have three layers and six heads.
RANKS = min(max(torch.cuda.device_count(), 1), 3)
STRATEGIES = ("ddp", "pipeline", "fsdp", "ring", "ulysses", *["zero3"] * bool(find_spec("deepspeed")))
HAS_BF16 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
needs_bf16 = pytest.mark.skipif(not HAS_BF16, reason="needs Ampere or later")


def on_gpus(overrides, *args, **options):
    return Case(RANKS, overrides, *args, device="cuda", **options)


def assert_follows_fp32(outcome):
    outcome.assert_follows_fp32()
    assert outcome.json("audit.json")["ok"]


@slow_cases(
    *(on_gpus(f"strategy={name} train.precision=fp32 model.attention=tiled", packing=True) for name in STRATEGIES)
)
def test_in_fp32_it_equals_one_process(outcome):
    outcome.assert_equals_one_process()


@needs_bf16
@slow_cases(
    *(on_gpus(f"strategy={name}", "qwen3", method) for name in STRATEGIES for method in ("full", "lora")),
    *(on_gpus(f"strategy={name}", "stored-nf4", "qlora") for name in STRATEGIES),
    on_gpus("strategy=ring train.recompute=full train.tile=true train.keep_attention=true", "mistral", packing=True),
    *(on_gpus(f"strategy=fsdp strategy.offload={kind}") for kind in ("activations", "optimizer", "all")),
    on_gpus("strategy=fsdp strategy.keep_gathered=all train.micro_batch_size=1"),
    on_gpus("strategy=ring train.recompute=full train.pair_layers=true"),
    on_gpus("strategy=fsdp train.precision=bf16-pure"),
    on_gpus("strategy=fsdp train.compile=true", method="lora"),
)
def test_in_bf16_it_follows_fp32(outcome):
    assert_follows_fp32(outcome)


@needs_bf16
@slow_cases(*(on_gpus("strategy=fsdp train.liger=true", architecture) for architecture in ("qwen3", "gemma2")))
def test_with_liger_it_follows_fp32(outcome):
    assert_follows_fp32(outcome)


@slow_cases(*(on_gpus(f"strategy={name} train.precision=fp16", method="lora") for name in STRATEGIES))
def test_in_fp16_it_follows_fp32(outcome):
    assert_follows_fp32(outcome)


@slow_cases(
    *(
        on_gpus(
            f"{layout} optimizer.name=adamw optimizer.lr=1e-4 train.clip=1", packing=True, probe="no_waiting_for_cuda"
        )
        for layout in ("strategy=ddp", "strategy=ring", "strategy=fsdp strategy.offload=activations")
    )
)
def test_no_pass_or_update_waits_for_the_device(outcome):
    assert len(outcome.metrics) == 3


@slow_cases(
    *(
        on_gpus(f"strategy={name} optimizer.name=adamw optimizer.lr=1e-4", "heavy", sizes=(2048,) * 4, max_length=2048)
        for name in STRATEGIES
    )
)
def test_the_allocated_peak_is_the_predicted_one(outcome):
    assert outcome.metrics
    for rank in outcome.json("audit.json")["ranks"]:
        # The audit's peak includes cuBLAS's workspaces, which the plan has among its overheads.
        assert 0.92 * rank["planned_peak_bytes"] <= rank["peak_bytes"] <= 1.03 * rank["planned_peak_bytes"] + 2**27
