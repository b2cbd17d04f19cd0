"""Hybrid models, packed and split between real ranks, against plain transformers on a document at a time."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.data.batches import make_sequences
from launcher.data.chat.template import DEFAULT_TEMPLATE
from tests.support import reference, tiny
from tests.support.cases import sampled_cases, slow_cases
from tests.support.in_process import model_and_batch, prepare
from tests.support.outcomes import Case
from tests.support.planning import answer, assert_sound
from tests.support.resuming import FIXTURES

FAMILIES = ("nemotron_h", "granite4", "lfm2")
# Past a plain scan's segment and its chunks, beside documents too short to reach every rank.
LONG = {"sizes": (300, 2, 70, 3, 530, 9), "max_length": 540, "batch_size": 1, "steps": 2, "packing": True}


@sampled_cases(
    *(Case(2, "strategy=fsdp", name, "lora", packing=True) for name in FAMILIES),
    *(Case(2, "strategy=pipeline train.recompute=full", name, "full", packing=True) for name in FAMILIES),
    *(
        Case(2, "strategy=ring", name, "full", packing=True, core=name == "nemotron_h")
        for name in (*FAMILIES, "qwen3_5", "jamba")
    ),
    *(Case(2, "strategy=ulysses", name, "lora", packing=True) for name in ("qwen3_5", "falcon_h1", "kimi_linear")),
    Case(2, "strategy=ring train.recompute=full train.tile=true", "qwen3_5", "qlora", **LONG),
    Case(2, "strategy=ulysses train.recompute=full train.pair_layers=true", "nemotron_h", **LONG),
    Case(2, "strategy=ring", "mamba", "lora", **LONG),
    Case(2, "strategy=zero3 strategy.context_parallel=2", "granite4", "qlora", packing=True),
    Case(2, "strategy=zero3", "lfm2", "lora", packing=True),
    Case(2, "strategy=ddp", "mamba", packing=True),
    # Three ranks divide neither the heads nor their groups.
    *(Case(3, "strategy=ring", name, packing=True) for name in ("qwen3_5", "nemotron_h")),
    Case(3, "strategy=ring", "odd-mamba", "lora", packing=True),
    Case(3, "strategy=ring", "granite4", sizes=(2, 5, 2), batch_size=1),
)
def test_a_hybrid_trains_as_in_one_process_and_its_result_loads(outcome, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        trained = outcome.assert_equals_one_process()
    assert "its own attention" not in " ".join(outcome.json("plan.json")["notes"])
    if outcome.case.method == "lora":
        merged = launcher.export(outcome.run, tmp_path / "merged", merge=True)
        ours, published = (load_file(folder / "model.safetensors") for folder in (merged, outcome.model))
        assert ours.keys() == published.keys()
        losses = [reference.mean_loss(one, tiny.documents(20, 9)).item() for one in (reference.load(merged), trained)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@slow_cases(
    *(
        Case(2, "strategy=ddp model.adapter=null", name, "lora", steps=1)
        for name in ("nemotron_h", "falcon_h1", "mamba", "granite4", "jamba")
    )
)
def test_every_default_target_learns_and_peft_loads_the_adapter(outcome):
    assert outcome.metrics
    learnt = {name: value for name, value in reference.trainable(outcome.result()).items() if "lora_B" in name}
    assert 2 * len(learnt) == len(load_file(outcome.run / "model" / "adapter_model.safetensors"))
    assert all(value.any() for value in learnt.values())
    assert any("in_proj" in name for name in learnt)
    assert any("out_proj" in name for name in learnt) == (outcome.case.architecture in ("granite4", "jamba"))


def test_a_kernel_for_a_whole_layer_cannot_skip_an_adapter(tmp_path, monkeypatch):
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as source

    def as_if_installed(projected, *args, outproj_weight, **options):
        return projected.new_zeros(*projected.shape[:2], len(outproj_weight))

    folder, documents = tiny.save_model(tmp_path / "model", "granite4"), tiny.documents(20, 9)
    adapter = tiny.save_adapter(tmp_path / "adapter", folder)
    expected = reference.mean_loss(reference.load(folder, adapter), documents) * reference.count_targets(documents)
    monkeypatch.setattr(source, "mamba2_split_conv1d_scan_combined", as_if_installed)
    before = dict(vars(source))
    model, batch = model_and_batch(folder, documents, f"model.adapter={adapter}", recompute=3)
    (loss := model(batch)).backward()
    torch.testing.assert_close(loss, expected)
    assert all(p.grad.any() for name, p in model.named_parameters() if "out_proj.lora" in name)
    assert vars(source) == before


def test_an_adapter_on_a_module_that_is_never_called_is_warned_of(tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9))
    job = prepare(tiny.save_model(tmp_path / "model", "jamba"), data, "method.targets=[dt_proj,x_proj]")
    assert any("layers.0.mamba.dt_proj and its like has no effect" in note for note in job.plan.notes)


@slow_cases(Case(2, "strategy=ring", probe="from_format_1_of_jamba"))
def test_a_run_of_format_1_goes_on_from_its_weights_with_the_right_template(outcome, tmp_path, messages):
    """It overlooked a column of images and the processor's chat template, and has idle adapters on `dt_proj`."""
    assert outcome.errors == [None, None]
    stored, before = outcome.run.parent / "fixture", shutil.copytree(FIXTURES / "format-1-jamba", tmp_path / "before")
    start = launcher.export(before / "run", tmp_path / "first step", merge=True)
    assert (start / "chat_template.jinja").read_text() == DEFAULT_TEMPLATE
    right = json.loads((stored / "model/chat_template.json").read_text())["chat_template"]
    for folder in (stored / "run" / "model", launcher.export(stored / "run", tmp_path / "merged", merge=True)):
        assert (folder / "chat_template.jinja").read_text() == right

    more = [f"output.dir={before / 'run'}", "train.steps=3"]
    job = prepare(before / "model", before / "data.jsonl", *more, recipe=before / "run/recipe.yaml")
    assert "goes on from its weights with the right ones" in messages.text
    sequences, place = make_sequences(job.corpus, None, job.recipe)[0], job.resumed.manifest.data
    batch = [*sequences.batches(None), *sequences.batches(None)][place.batch]
    rows = [job.corpus.document(number).T.tolist() for sequence in batch for number in sequence]
    model = reference.load(start)
    documents = [{"input_ids": ids, "labels": labels} for ids, labels in rows]
    (expected,) = reference.train(model, [documents], torch.optim.SGD(model.parameters(), 0))
    assert tiny.read_jsonl(stored / "run/metrics.jsonl")[1]["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert any("dt_proj" in key for key in load_file(stored / "run" / "model" / "adapter_model.safetensors"))


@pytest.mark.slow
def test_qwen_3_5_plans_a_million_tokens_on_one_node_and_names_the_kernels_that_would_help():
    job = ["model.name=Qwen/Qwen3.5-9B", "method=lora", "data.max_length=1048576", "train.batch_size=1"]
    plain, default, fused = (
        assert_sound(answer(None, [*job, f"train.scan_kernels={asked}"], gpus="8xH100"))
        for asked in ("false", "auto", "true")
    )
    packages = {"flash-linear-attention", "causal-conv1d"}
    used = [packages & {one.name for one in plan.kernels} for plan in (plain, default, fused)]
    assert used == [set(), {"flash-linear-attention"}, packages]
    assert any("pip install --no-build-isolation causal-conv1d" in note for note in default.notes)
    assert fused.step_seconds < default.step_seconds < plain.step_seconds
    refusal = answer(None, [*job, "train.scan_kernels=true", "data.max_length=512"], gpus="8xT4")
    assert "needs 16-bit precision on an Ampere card" in refusal.message
