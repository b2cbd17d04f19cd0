"""A run that starts from a result goes on from the very model that was trained."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import launcher
from launcher import BadInput, Refusal
from tests.support import results, tiny
from tests.support.results import files_of, first_loss, load_by_card, loss_of, on_chats, prepare, reported_loss, train

pytestmark = pytest.mark.slow


def text_of(job):
    return job.spec.tokenizer(None).decode(job.corpus.document(0)[:, 0].tolist())


def test_an_adapter_supplies_its_base_method_template_tokens_and_rotary_scaling(here, first_stage):
    second = train(f"model.adapter={first_stage}", "output.dir=second")
    assert first_loss(second) == pytest.approx(reported_loss(first_stage), abs=1e-5)
    assert loss_of(*load_by_card(second / "model")) == pytest.approx(reported_loss(second), abs=1e-5)
    for name in ("chat_template.jinja", "generation_config.json", "base_config/config.json", "tokenizer.json"):
        assert (second / "model" / name).read_bytes() == (first_stage / "model" / name).read_bytes()


@pytest.mark.parametrize("named", ["model.name={run}", "model.adapter={run}/checkpoints/step-00000002"])
def test_a_run_or_a_checkpoint_stands_for_its_result(here, first_stage, named):
    run = shutil.copytree(first_stage, here / "first")
    job = prepare(*on_chats(), named.format(run=run))
    assert job.spec.is_qlora and text_of(job).startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert job.spec.adapter.weights.read_bytes() == (run / "model/adapter_model.safetensors").read_bytes()


def test_what_the_user_writes_outranks_the_adapter_and_a_copied_default_does_not(here, first_stage, messages):
    start = [*on_chats(), f"model.adapter={first_stage}"]
    job = prepare(*start, "method=lora", "data.system_prompt=null", "model.rope_scaling=null")
    assert (job.spec.is_qlora, job.spec.changes_config()) == (False, False)
    assert text_of(job).startswith("<|im_start|>user") and "trained with method=qlora" in messages.text
    assert text_of(prepare(*start, "data.chat_template=own.jinja")).startswith("s> Be brief.</s>u> ")
    (here / "team.yaml").write_text("model: {rope_scaling: null}\ndata: {system_prompt: null}\nmethod: {rank: 16}")
    job = prepare(*start, recipe="team.yaml")
    assert job.spec.changes_config() and "Be brief." in text_of(job)
    saved = prepare(*on_chats(), "model.name=base").folder.path / "recipe.yaml"
    job = prepare(f"model.name={first_stage}", recipe=saved)
    assert job.spec.changes_config() and "Be brief." in text_of(job)


@pytest.mark.parametrize(
    "override", ["method.rank=16", "method.dropout=0.1", "method.alpha=3", "method.targets=[q_proj]"]
)
def test_a_setting_that_the_adapter_would_outrank_is_an_error(here, first_stage, override):
    with pytest.raises(BadInput, match=rf"{override.partition('=')[0]}=.* would be ignored"):
        prepare(*on_chats(), f"model.adapter={first_stage}", "method.rank=4", override)


def test_another_base_is_refused_unless_the_user_insists_and_a_copy_is_no_other(here, first_stage):
    start = [*on_chats(), f"model.adapter={first_stage}"]
    assert prepare(*start, "model.name=base").spec.adapter
    results.save_base(here / "other", initializer_range=0.05)
    for command in (prepare, lambda *words: launcher.plan(None, words, cpu_ranks=1)):
        with pytest.raises(BadInput, match=r"was trained on .*model\.other_base=true"):
            command(*start, "model.name=other")
    with pytest.raises(BadInput, match=r"is an adapter for .*, not for model"):
        prepare(*results.on_pairs(), "model.name=other", f"objective.reference={first_stage}")
    with pytest.raises(BadInput, match=r"another model\.rope_scaling"):
        prepare(*results.on_pairs(), "model.name=base", f"objective.reference={first_stage}")
    assert prepare(*start, "model.name=other", "model.other_base=true").spec.source.repository.name.endswith("other")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"modules_to_save": ["lm_head"]}, "unties"), ({"alora_invocation_tokens": [7, 8]}, "alora_invocation_tokens")],
)
def test_an_adapter_that_peft_would_run_otherwise_is_refused(here, options, complaint):
    results.save_base(here / "tied", tie_word_embeddings=True)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **options)
    get_peft_model(AutoModelForCausalLM.from_pretrained("tied"), config).save_pretrained("adapter")
    with pytest.raises(Refusal, match=complaint):
        prepare(*on_chats(), "model.adapter=adapter")


def test_an_adapter_from_elsewhere_is_evaluated_and_merged_as_peft_runs_it(here):
    adapter = tiny.save_adapter(here / "adapter", here / "base", use_rslora=True)
    expected = loss_of(results.reference.load("base", adapter), results.make_tokenizer())
    assert results.evaluated(adapter)["loss"] == pytest.approx(expected, abs=1e-5)
    for merge in (False, True):
        folder = launcher.export(adapter, here / f"merge-{merge}", merge=merge)
        assert loss_of(*load_by_card(folder)) == pytest.approx(expected, abs=1e-5)
    saved = json.loads((here / "merge-False/adapter_config.json").read_text())
    assert (saved["use_rslora"], saved["lora_alpha"] / saved["r"]) == (False, 8 / 4**0.5)


def test_scaling_a_model_that_is_already_scaled_never_undoes_its_own(here):
    own = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    results.save_base(here / "long", rope_parameters=own)

    def config(scaling):
        return prepare(*on_chats(), "model.name=long", f"model.rope_scaling={scaling}").spec.config()

    assert config("{rope_type:yarn,factor:4}").rope_parameters == AutoConfig.from_pretrained("long").rope_parameters
    longer = config("{rope_type:yarn,factor:16}")
    assert (longer.rope_parameters, longer.max_position_embeddings) == (own | {"factor": 16}, 1024)
    with pytest.raises(BadInput, match="already scaled, with rope_type yarn"):
        config("{rope_type:linear,factor:2}")


def test_later_edits_to_a_template_an_adapter_or_a_bases_other_files_change_nothing(here):
    first = train("model.name=base", "data.chat_template=own.jinja", "output.dir=first")
    second = train("objective=dpo", "model.adapter=first/model", "data.chat_template=own.jinja", "output.dir=second")

    def outcome(name):
        replies = launcher.generate(second, "hi", base=True, max_new_tokens=6)
        return replies, files_of(launcher.export(second, here / name, merge=True))

    before = outcome("before")
    shutil.rmtree(first)
    (here / "own.jinja").write_text("{{ messages[-1].content }}")
    (here / "base/eval_results.json").write_text("{}")
    assert outcome("after") == before
    assert launcher.train(second, ["train.steps=3"], cpu_ranks=1) == second
    assert len(tiny.read_jsonl(second / "metrics.jsonl")) == 3
    assert (second / "model/chat_template.jinja").read_text() == results.OWN_TEMPLATE


def test_a_base_that_its_own_run_has_moved_aside_is_found_and_kept(here):
    whole = train("model.name=base", "method=full", "output.dir=whole")
    on_top = train("model.name=whole")
    assert first_loss(on_top) == pytest.approx(reported_loss(whole), abs=1e-5)
    launcher.train(whole, ["train.steps=3"], cpu_ranks=1)
    launcher.clean(whole)
    assert loss_of(*load_by_card(on_top / "model")) == pytest.approx(reported_loss(on_top), abs=1e-5)
    merged = launcher.export(on_top, here / "merged", merge=True)
    assert loss_of(*load_by_card(merged)) == pytest.approx(reported_loss(on_top), abs=1e-5)
    assert prepare("train.steps=3", recipe=on_top).steps_done == 2
    shutil.rmtree(whole / "model-step-2")
    with pytest.raises(BadInput, match="which holds other weights now"):
        launcher.export(on_top, here / "never", merge=True)
    shutil.rmtree(here / "base")
    assert torch.isfinite(torch.tensor(launcher.generate(whole, "hi", max_new_tokens=2)[0]["tokens"])).all()


def test_an_evaluation_does_not_take_another_reference_for_the_runs(here):
    results.save_base(here / "judge", initializer_range=0.05)
    run = train("objective=dpo", "model.name=base", "objective.reference=judge", "data.eval_path=pairs.jsonl")
    shutil.copytree("judge", "kept")
    results.save_base(here / "judge", initializer_range=0.06)
    with pytest.raises(BadInput, match="has changed or moved"):
        launcher.evaluate(run, cpu_ranks=1)
    scores = launcher.evaluate(run, ["objective.reference=kept"], cpu_ranks=1)
    assert scores["loss"] == pytest.approx(reported_loss(run), abs=1e-5)
