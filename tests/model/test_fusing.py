"""Liger's kernels, run by Triton's interpreter, and compiled layers."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher import BadInput, Refusal, load_recipe
from launcher.model.fusing import fusable
from tests.support import in_process, tiny
from tests.support.cases import cases, needs_liger
from tests.support.outcomes import Case
from tests.support.planning import answer

LLAMA = "model.name=meta-llama/Llama-3.1-8B"
SHORT = {"sizes": (7, 3, 5, 4), "batch_size": 2}


def fused_in(architecture, change=lambda layer: None, **changes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny.tiny_config(architecture, **changes))
    layer = next(module for name, module in model.named_modules() if name.endswith(".0"))
    change(layer)
    found = {module for module, _ in fusable(model)}
    return {name.rpartition(".")[2] for name, module in layer.named_modules() if module in found}


def test_only_modules_that_compute_the_same_are_replaced():
    norms = {"input_layernorm", "post_attention_layernorm"}
    assert fused_in("llama") == {*norms, "mlp"}
    assert fused_in("qwen3") == {*norms, "mlp", "q_norm", "k_norm"}
    assert fused_in("gemma2") == {*norms, "mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm"}
    assert fused_in("cohere") == {"mlp"}  # Its norm subtracts the mean.
    assert fused_in("gpt2") == set()
    assert fused_in("llama", hidden_act="gelu") == norms  # Liger's is the tanh form.
    clamped = torch.nn.Sequential(torch.nn.Hardtanh(-7, 7), torch.nn.SiLU())
    assert fused_in("llama", lambda layer: setattr(layer.mlp, "act_fn", clamped)) == norms


@needs_liger
@cases(
    Case(2, "strategy=fsdp train.liger=true train.recompute=2", "qwen3", **SHORT),
    Case(2, "strategy=ring train.liger=true train.tile=true", "gemma2", "qlora", **SHORT),
    Case(2, "strategy=zero3 train.liger=true", "llama", "lora", **SHORT),
)
def test_with_liger_the_result_is_that_of_one_process(outcome):
    outcome.assert_equals_one_process()
    assert outcome.json("plan.json")["liger"]


@needs_liger
@cases(Case(2, "strategy=ddp train.liger=true", probe="liger_footprints", steps=1, **SHORT))
def test_the_planners_stand_ins_allocate_and_save_what_ligers_kernels_do(outcome):
    assert outcome.metrics
    real, stand_ins = outcome.probed[0]
    assert real == stand_ins
    assert all(allocated and saved for allocated, saved in real)


def test_the_plan_counts_what_liger_saves():
    job = [LLAMA, "train.recompute=none", "train.micro_batch_size=1"]
    plain, fused = (answer(None, [*job, f"train.liger={it}"], gpus="1xH100") for it in ("auto", "true"))
    assert (plain.liger, fused.liger) == (False, True)
    assert fused.devices[0].activations_bytes < 0.8 * plain.devices[0].activations_bytes
    assert fused.step_seconds < plain.step_seconds


def test_liger_is_refused_where_it_cannot_run():
    for model, gpus, reason in [(LLAMA, "4xT4", "Ampere"), ("model.name=bigcode/starcoder", "1xH100", "finds no")]:
        refusal = answer(None, [model, "train.liger=true"], gpus=gpus)
        assert isinstance(refusal, Refusal)
        assert reason in refusal.message
        assert refusal.fixes[0].overrides == ("train.liger=auto",)
    with pytest.raises(BadInput, match="choose one"):
        load_recipe(None, [LLAMA, "train.liger=true", "train.compile=true"])


@cases(Case(2, "strategy=ring train.compile=true train.recompute=2", method="lora", probe="compiled_layers"))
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
