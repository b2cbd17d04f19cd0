"""The fused kernels in a model, run by Triton's interpreter, and compiled layers."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher import BadInput, Refusal, load_recipe
from launcher.kernels import FUSED_OPERATIONS
from launcher.model.fusing import find_fusions
from tests.support import in_process, tiny
from tests.support.cases import in_whole_matrix, slow_cases
from tests.support.outcomes import Case
from tests.support.planning import answer

LLAMA = "model.name=meta-llama/Llama-3.1-8B"
SHORT = {"sizes": (7, 3, 5, 4), "batch_size": 2, "steps": 2}
FUSED = "train.liger=true train.triton=true"


def fused_in(architecture, change=lambda layer: None, **changes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny.tiny_config(architecture, **changes))
    layer = next(module for name, module in model.named_modules() if name.endswith(".0"))
    change(layer)
    found = {module for module, _ in find_fusions(model)}
    return {name.rpartition(".")[2] for name, module in layer.named_modules() if module in found}


def test_only_modules_that_compute_the_same_are_replaced():
    usual = {"input_layernorm", "post_attention_layernorm", "self_attn"}
    assert fused_in("llama") == {*usual, "mlp"}
    assert fused_in("qwen3") == {*usual, "mlp", "q_norm", "k_norm"}
    assert fused_in("gemma2") == {*usual, "mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm"}
    assert fused_in("phi3") == {*usual, "mlp"}  # Its gate and its input come from one projection.
    assert fused_in("mixtral") == {*usual, "experts"}
    assert fused_in("gpt-oss") == usual  # Its experts clamp their gates.
    assert fused_in("cohere") == {"mlp"}  # Its norm subtracts the mean, and it rotates neighbouring channels.
    assert fused_in("gpt2") == set()
    assert fused_in("llama", hidden_act="gelu") == usual  # Liger's is the tanh form.
    clamped = torch.nn.Sequential(torch.nn.Hardtanh(-7, 7), torch.nn.SiLU())
    assert fused_in("llama", lambda layer: setattr(layer.mlp, "act_fn", clamped)) == usual


@slow_cases(
    Case(2, f"strategy=fsdp {FUSED} train.recompute=2", "qwen3", **SHORT),
    Case(2, f"strategy=ring {FUSED} train.tile=true", "gemma2", "qlora", **SHORT),
    Case(2, f"strategy=zero3 {FUSED}", "phi3", "lora", **SHORT),
    Case(2, f"strategy=pipeline {FUSED}", "qwen3_5", **SHORT),
    Case(2, f"strategy=fsdp strategy.expert_parallel=2 {FUSED} method.experts=true", "mixtral", "qlora", **SHORT),
    Case(2, "strategy=ddp train.triton=true", "gpt-oss-mxfp4", "lora", **SHORT),
    *in_whole_matrix(Case(2, f"strategy=ddp {FUSED}", "deepseek-fp8", "lora", **SHORT)),
)
def test_on_the_fused_kernels_the_result_is_that_of_one_process(outcome):
    outcome.assert_equals_one_process()
    plan = outcome.json("plan.json")
    assert plan["liger"] == ("liger" in outcome.case.overrides)
    assert {"triton"} <= {kernel["name"] for kernel in plan["kernels"] if kernel["operation"] in FUSED_OPERATIONS}


@slow_cases(Case(2, f"strategy=ddp {FUSED}", probe="wrong_rotary_kernel", **SHORT))
def test_a_wrong_kernel_that_was_asked_for_is_refused_by_name(outcome):
    assert all(
        "triton rotary embedding kernel is off" in error and "train.triton=auto" in error for error in outcome.errors
    )


@slow_cases(Case(2, "strategy=ddp train.liger=true", probe="liger_footprints", **SHORT))
def test_the_planners_stand_ins_allocate_and_save_what_ligers_kernels_do(outcome):
    assert outcome.metrics
    real, stand_ins = outcome.probed[0]
    assert real == stand_ins
    assert all(allocated and saved for allocated, saved in real)


def test_the_plan_takes_the_fused_kernels_by_default_and_counts_what_they_save():
    job = [LLAMA, "train.recompute=none", "train.micro_batch_size=1"]
    plain, fused = (answer(None, job + off, gpus="1xH100") for off in (["train.liger=false", "train.triton=false"], []))
    assert (plain.liger, fused.liger) == (False, True)
    assert plain.strategy == fused.strategy == "ddp"  # On one card, FSDP saves no launches.
    assert [kernel.name for kernel in fused.kernels] == ["cudnn", "liger", "triton", "triton"]
    activated = 32 * 2048 * 14336 * 2  # The fused gate does not save each layer's activated half, in bf16.
    assert plain.devices[0].activations_bytes - fused.devices[0].activations_bytes >= activated
    assert fused.step_seconds < plain.step_seconds and fused.launches < plain.launches


def test_a_recipe_that_asks_for_liger_is_planned_for_a_model_that_has_no_use_for_it():
    plan = answer(None, ["model.name=bigcode/starcoder", "train.liger=true"], gpus="1xH100")
    assert not plan.liger
    assert any("train.liger=true finds no gated" in note for note in plan.notes)


def test_liger_is_refused_where_it_cannot_run():
    refusal = answer(None, [LLAMA, "train.liger=true"], gpus="4xT4")
    assert isinstance(refusal, Refusal)
    assert "Ampere" in refusal.message
    assert refusal.fixes[0].overrides == ("train.liger=auto",)
    with pytest.raises(BadInput, match="choose one"):
        load_recipe(None, [LLAMA, "train.liger=true", "train.compile=true"])


@slow_cases(Case(2, "strategy=ring train.compile=true train.recompute=2", method="lora", probe="compiled_layers"))
def test_compiled_layers_give_the_result_of_one_process(outcome):
    outcome.assert_equals_one_process()
    for compiled, eager in outcome.probed:
        assert compiled > 0 == eager


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "method"), [("llama", "lora"), ("mixtral", "qlora")])
def test_later_layers_reuse_the_first_ones_compiled_code(tmp_path, monkeypatch, architecture, method):
    graphs, after_each_layer = [], []
    counting = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", counting)
    torch.compiler.reset()
    folder = tiny.save_model(tmp_path / "model", architecture)
    model, batch = in_process.model_and_batch(folder, tiny.documents(20, 9), f"method={method}", compiles=True)
    for layer in model.layers:
        layer.register_forward_hook(lambda *_: after_each_layer.append(len(graphs)))
    model(batch)
    assert len(after_each_layer) > 1
    assert after_each_layer[-1] == after_each_layer[0] > 0
