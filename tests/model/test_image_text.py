"""Image-text checkpoints, tuned on text: only the language model trains, and the result is the published class."""

import json
import warnings

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import launcher
from launcher import BadInput
from launcher.model.configuration import configure
from launcher.model.source import ModelSource
from tests.support import reference, tiny
from tests.support.cases import sampled_cases, slow_cases
from tests.support.in_process import prepare
from tests.support.outcomes import Case
from tests.support.planning import answer
from tests.support.tokenizer import make_tokenizer


def weights_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def assert_is_the_published_class(folder, base):
    found, published = weights_in(folder), weights_in(base)
    assert {key: one.shape for key, one in found.items()} == {key: one.shape for key, one in published.items()}
    untrained = [key for key in published if tiny.BESIDE_THE_TEXT.search(key)]
    assert len(untrained) > 5
    for key in untrained:
        assert found[key].dtype == published[key].dtype
        assert torch.equal(found[key], published[key])
    for name in ("config.json", "preprocessor_config.json"):
        ours, theirs = (json.loads((one / name).read_text()) for one in (folder, base))
        assert all(ours[key] == theirs[key] for key in ("architectures", "model_type", "do_resize") if key in theirs)
    assert "AutoModelForImageTextToText" in (folder / "README.md").read_text()


@sampled_cases(
    *(Case(2, "strategy=fsdp", name, "full", packing=True) for name in tiny.IMAGE_TEXT),
    *(Case(2, "strategy=pipeline", name, "lora", packing=True) for name in tiny.IMAGE_TEXT),
    Case(2, "strategy=ring", "qwen3_vl", "lora", packing=True),
    Case(2, "strategy=ring", "gemma4", "full", packing=True),
    Case(2, "strategy=ulysses", "gemma3", "qlora", packing=True),
    Case(2, "strategy=ulysses", "mistral3", "full", packing=True),
    Case(2, "strategy=zero3", "qwen3_vl", "qlora"),
    Case(2, "strategy=ddp", "mistral3", "full"),
)
def test_the_language_model_trains_as_in_one_process_and_the_rest_is_carried_over(outcome, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        trained = outcome.assert_equals_one_process()
    text = [p for name, p in reference.load(outcome.model).named_parameters() if not tiny.BESIDE_THE_TEXT.search(name)]
    plan = outcome.json("plan.json")
    assert plan["parameters"] - (plan["trainable_parameters"] if outcome.adapter else 0) == sum(p.numel() for p in text)
    whole = launcher.export(outcome.run, tmp_path / "merged", merge=True) if outcome.adapter else outcome.run / "model"
    assert_is_the_published_class(whole, outcome.model)
    documents = tiny.documents(20, 9, seed=3)
    losses = [reference.mean_loss(model, documents).item() for model in (reference.load(whole), trained)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@slow_cases(
    Case(2, "strategy=fsdp model.adapter=null", "qwen3_5", "lora", steps=1),
    Case(2, "strategy=fsdp model.adapter=null method.targets=[q_proj,up_proj]", "mistral3", "lora", steps=1),
)
def test_a_new_adapter_fits_the_published_class_and_leaves_the_tower_alone(outcome):
    assert outcome.metrics
    loaded = {name.replace(".default", "") for name in reference.trainable(outcome.result())}
    assert loaded == weights_in(outcome.run / "model").keys()
    assert all(".language_model." in name for name in loaded)


def test_a_text_only_model_takes_data_with_images_only_without_them(tmp_path, chat_model):
    Image.new("RGB", (4, 3)).save(tmp_path / "cat.png")
    turns = [{"from": "human", "value": "<image>\nWhat is this?"}, {"from": "gpt", "value": "A cat."}]
    file = tiny.write_jsonl(tmp_path / "cats.jsonl", [{"conversations": turns, "image": "cat.png"}])
    with pytest.raises(BadInput, match=r"images.*data\.ignore_columns="):
        prepare(chat_model, file)
    assert len(prepare(chat_model, file, "data.ignore_columns=image").corpus.lengths) == 1


@slow_cases(
    *(
        Case(2, f"strategy={strategy}", name, probe="from_format_1_of_an_image_text_model")
        for name, strategy in (("qwen3_5", "pipeline"), ("gemma3", "zero3"))
    )
)
def test_a_run_of_format_1_resumes_and_exports_as_the_published_class(outcome):
    """Qwen3.5 was stored under its text-only class's names, with AdamW's state; Gemma 3 with its tower."""
    assert outcome.errors == [None, None]
    case, documents = outcome.run.parent, tiny.documents(20, 9, seed=3)
    stored = case / "fixture" / outcome.case.architecture
    model = AutoModelForCausalLM.from_pretrained(stored / "model").train()
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    if (stored / "adapter").exists():
        model = PeftModel.from_pretrained(model, stored / "adapter", is_trainable=True)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, weight_decay=0)
    last = launcher.export(stored / "run", case / "last step", merge=True)
    expected = []
    for exported, steps in ((case / "first step", outcome.steps()[:1]), (last, outcome.steps()[1:])):
        expected += [step["loss"] for step in reference.train(model, steps, optimizer, None)]
        assert_is_the_published_class(exported, stored / "model")
        torch.testing.assert_close(*(reference.mean_loss(one, documents) for one in (reference.load(exported), model)))
    found = [line["loss"] for line in tiny.read_jsonl(stored / "run" / "metrics.jsonl")]
    assert found == pytest.approx(expected, abs=1e-5)


def test_names_of_the_text_only_class_still_work_in_a_recipe(tmp_path):
    job = [f"model.name={tiny.save_model(tmp_path / 'model', 'qwen3_5')}", "data.max_length=32", "strategy=pipeline"]
    placed = "{model.embed_tokens:0,model.layers:1,model.layers.0:0,model.norm:1,lm_head:1}"
    targets = "method.targets=[model.layers.2.self_attn.q_proj]"
    plan = answer(None, [*job, f"strategy.device_map={placed}", targets, "method.rank=1"], cpu_ranks=2)
    assert (plan.stage_boundaries, plan.trainable_parameters) == (
        (0, 1, 3),
        48 + 2 * 48,
    )  # Its queries come with their gates.


@slow_cases(Case(2, "strategy=fsdp", "gemma3", "lora", steps=1, probe="from_an_adapter_on_the_tower_too"))
def test_a_starting_adapter_on_a_tower_is_kept_and_merged(outcome, tmp_path):
    assert outcome.metrics
    start, result = (weights_in(folder) for folder in (outcome.run.with_name("adapter"), outcome.run / "model"))
    assert start.keys() == result.keys()
    assert {torch.equal(start[key], result[key]) for key in start if "vision" in key} == {True}
    merged = reference.load(launcher.export(outcome.run, tmp_path / "merged", merge=True))
    torch.testing.assert_close(merged.state_dict(), outcome.result().merge_and_unload().state_dict())


def test_rotary_scaling_keeps_the_sections_that_images_need(tmp_path):
    tiny.tiny_config("qwen3_vl").save_pretrained(tmp_path)
    recipe = launcher.load_recipe(None, [f"model.name={tmp_path}", "model.rope_scaling={rope_type:yarn,factor:4}"])
    rotary = configure(ModelSource.open(str(tmp_path), None, False), recipe.model).text_config.rope_parameters
    assert (rotary["rope_type"], rotary["mrope_section"], rotary["mrope_interleaved"]) == ("yarn", [2, 1, 1], True)


@slow_cases(Case(2, "strategy=fsdp train.router_loss=0.1", "qwen3_vl_moe", steps=1))
def test_a_mixture_inside_has_its_load_balancing_loss(outcome):
    assert outcome.metrics[0]["router_loss"] == pytest.approx(2)  # Each token takes both experts.


def test_mistral_3_as_published_is_untied_and_has_its_processors_chat_template(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "mistral3", tie_word_embeddings=False)
    written = json.loads((folder / "config.json").read_text())
    del written["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(written))
    tokenizer = make_tokenizer()
    template, tokenizer.chat_template = "{% for one in messages %}[{{ one.content }}]{% endfor %}", None
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    spec = prepare(folder, tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9))).spec
    assert not spec.config().tie_word_embeddings
    assert spec.tokenizer(None).chat_template == template
