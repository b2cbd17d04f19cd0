"""The values of the code for GPUs: CUDA's autocast and operators, and the choice among kernels."""

import pytest
import torch

from tests.support import reference
from tests.support.cases import sampled_cases, slow_cases
from tests.support.outcomes import Case
from tests.support.resuming import OTHER_DATA

MEMORY_OPTIMIZATIONS = "train.recompute=full train.tile=true train.keep_attention=true"


def simulated(overrides, architecture="llama", method="full", probe="watched", **options):
    options = {"sizes": (23, 9, 40, 14), "steps": 2} | options
    return Case(2, overrides, architecture, method, probe=probe, device="simulated", **options)


@sampled_cases(
    simulated("strategy=ddp", "gpt2"),
    simulated("strategy=fsdp strategy.expert_parallel=1 method.experts=true", "mixtral", "lora"),
    simulated("strategy=pipeline", "qwen"),
    simulated("strategy=fsdp", "gemma3", "lora"),
    simulated("strategy=ring", "qwen3_vl", "lora"),
    simulated("strategy=pipeline", "gemma4", "lora"),
    simulated(
        f"strategy=ring {MEMORY_OPTIMIZATIONS} strategy.offload=activations",
        "mistral",
        "qlora",
        packing=True,
        batch_size=2,
    ),
    simulated(f"strategy=ulysses {MEMORY_OPTIMIZATIONS} train.pair_layers=true", "gpt-oss", "lora"),
    simulated("strategy=ring train.recompute=full", "nemotron_h", "lora", packing=True, batch_size=2),
    simulated("strategy=fsdp", "qwen3-fp8", "lora"),
    simulated("strategy=fsdp method.dora=true", "qwen", "lora"),
    simulated("strategy=fsdp strategy.expert_parallel=2 method.experts=true", "mixtral", "qlora"),
    simulated("strategy=fsdp strategy.offload=all"),
    simulated("strategy=ddp", "dbrx", "lora"),
    # In fp16 the experts take a matmul each, as on cards without a grouped kernel.
    simulated("strategy=ddp method.experts=true train.precision=fp16", "gpt-oss-mxfp4", "lora"),
)
def test_a_run_follows_fp32(outcome):
    outcome.assert_follows_fp32()


@slow_cases(simulated("strategy=ring method.vision=all", "gemma3", images=True, packing=True))
def test_a_trained_tower_and_two_way_attention_follow_fp32(outcome):
    outcome.assert_follows_fp32()


@slow_cases(simulated("strategy=fsdp", eval_sizes=(9, 20)))
def test_cudas_operators_are_used(outcome):
    outcome.assert_follows_fp32()
    assert outcome.json("plan.json")["attention"] == "cudnn"
    assert {name for seen in outcome.probed for name in seen["calls"]} == {"cudnn", "flash", "addmm in fp32"}


@slow_cases(simulated("strategy=fsdp", probe="slow_cudnn"))
def test_the_fastest_kernel_is_taken_and_the_plan_follows_it(outcome):
    outcome.assert_follows_fp32()
    plan = outcome.json("plan.json")
    assert (plan["attention"], plan["attention_candidates"][:2]) == ("torch-flash", ["cudnn", "torch-flash"])
    assert all("cudnn" not in seen["calls"] for seen in outcome.probed)


@slow_cases(simulated("strategy=fsdp", probe="wrong_cudnn"))
def test_a_kernel_that_is_wrong_on_one_rank_is_dropped_on_all(outcome):
    outcome.assert_follows_fp32()
    (warning,) = outcome.probed[0]["warnings"]
    assert "the cudnn attention kernel is off by" in warning and "sim:1" in warning
    assert outcome.json("plan.json")["attention"] == "torch-flash"


@slow_cases(simulated("strategy=fsdp", probe="broken_flash_attn"))
def test_a_flash_attn_that_cannot_be_imported_leaves_the_next_best_kernel(outcome):
    outcome.assert_follows_fp32()
    plan = outcome.json("plan.json")
    assert plan["attention"] == "cudnn" and "flash" not in plan["attention_candidates"]
    assert any("flash-attn is installed but cannot be imported (undefined symbol" in note for note in plan["notes"])


@slow_cases(
    simulated("strategy=ring", "qwen3_5", "lora", "scan_kernels_installed", packing=True, batch_size=2),
    simulated("strategy=fsdp", "granite4", "lora", "scan_kernels_installed", packing=True, batch_size=2),
)
def test_a_hybrid_takes_its_makers_kernels(outcome):
    outcome.assert_follows_fp32()
    assert "torch" not in [one["name"] for one in outcome.json("plan.json")["kernels"]]


@slow_cases(simulated("strategy=ulysses", "qwen3_5", "lora", "wrong_delta_rule", packing=True, batch_size=2))
def test_a_scan_kernel_that_is_wrong_on_one_rank_is_dropped_on_all(outcome):
    outcome.assert_follows_fp32()
    (warning,) = outcome.probed[0]["warnings"]
    assert "the flash-linear-attention gated delta rule kernel is off by" in warning and "sim:1" in warning
    assert [one["name"] for one in outcome.json("plan.json")["kernels"]] == ["cudnn", "causal-conv1d", "torch"]


@slow_cases(simulated("strategy=ring", method="lora", probe="evaluated"))
def test_an_evaluation_runs_on_the_device(outcome):
    assert outcome.metrics
    documents = [document for some in OTHER_DATA.values() for document in some]
    for key, model in (("loss", outcome.result()), ("base_loss", outcome.start())):
        expected = reference.mean_loss(model, documents).item()
        assert outcome.probed[0][key] == pytest.approx(expected, rel=torch.finfo(torch.bfloat16).eps)
