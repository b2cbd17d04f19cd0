"""Every preference objective equals plain transformers in one process, on every layout."""

import itertools

import pytest
import torch
from transformers import AutoTokenizer

import launcher
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from tests.support import command, pairs, reference, tiny
from tests.support.cases import WHOLE_MATRIX, cases, sampled_cases, slow_cases
from tests.support.outcomes import Case

STRATEGIES = ("ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses")
OBJECTIVES = ("dpo", "simpo", "orpo")
# Tied, windowed and hybrid.
MODELS = ("qwen", "mistral", "granite4")
METHODS = ("full", "lora", "qlora")


def paired(ranks, overrides, architecture="llama", method="full", **options):
    options = {"pairs": pairs.MIXED, "batch_size": 3, "learning_rate": 0.02} | options
    return Case(ranks, overrides, architecture, method, **options)


def matrix():
    """Each objective under each strategy on both counts of ranks. The models take turns, except with WHOLE_MATRIX."""
    settings = itertools.product((2, 3), enumerate(STRATEGIES), enumerate(OBJECTIVES), enumerate(MODELS))
    for ranks, (column, strategy), (row, objective), (place, model) in settings:
        if WHOLE_MATRIX or place == (ranks + column + row) % 3:
            method = METHODS[(column // 2 + row + place) % 3]
            packing = bool((ranks + column + place) % 2)
            overrides = f"objective={objective} strategy={strategy}"
            core = ranks == 2 and (objective, strategy) in (("dpo", "fsdp"), ("simpo", "ddp"), ("orpo", "pipeline"))
            yield paired(ranks, overrides, model, method, packing=packing, core=core)


@sampled_cases(*matrix(), pairwise=("objective", "ranks"))
def test_each_objective_equals_one_process(outcome):
    pairs.assert_equals_one_process(outcome)


MEMORY_OPTIMIZATIONS = "train.recompute=full train.tile=true train.keep_attention=true"


@slow_cases(
    paired(2, "objective=dpo objective.loss=hinge objective.beta=0.5 strategy=fsdp", "gemma2"),
    paired(2, "objective=dpo objective.loss=ipo objective.beta=2 strategy=ring", "gpt-oss", "lora", packing=True),
    paired(2, "objective=dpo objective.label_smoothing=0.2 objective.sft_weight=0.5 strategy=pipeline", "qwen3_5"),
    paired(
        2,
        f"objective=simpo objective.margin=1.5 strategy=ring {MEMORY_OPTIMIZATIONS}",
        "mixtral",
        packing=True,
        max_length=128,
        batch_size=1,
    ),
    paired(2, "objective=dpo strategy=ulysses train.micro_batch_size=3", "gemma3", "lora"),
    paired(2, "objective=orpo strategy=fsdp", "bloom", packing=True),
    paired(2, "objective=dpo strategy=ddp", "gpt2", "lora"),
    paired(4, "objective=dpo strategy=ring strategy.context_parallel=2", batch_size=2),
)
def test_other_losses_models_and_layouts(outcome):
    pairs.assert_equals_one_process(outcome)


@slow_cases(*(paired(2, "objective=dpo strategy=ring", model, steps=1, batch_size=7) for model in ("llama", "lfm2")))
def test_a_prompt_is_computed_once_where_the_model_allows(outcome):
    twice = sum(2 * prompt + chosen + rejected for prompt, chosen, rejected in pairs.MIXED)
    saved = sum(prompt - 1 for prompt, *_ in pairs.MIXED) if outcome.case.architecture == "llama" else 0
    assert outcome.metrics[0]["tokens"] == sum(rank["tokens"] for rank in outcome.json("audit.json")["ranks"])
    assert outcome.metrics[0]["tokens"] == twice - saved


HELD_OUT = ((5, 8, 3), (11, 2, 9), (7, 7, 4), (20, 5, 5))


@slow_cases(*(paired(2, f"objective=dpo strategy={one}", eval_sizes=HELD_OUT) for one in ("ring", "pipeline")))
def test_evaluation_has_the_metrics_and_the_report_shows_them(outcome):
    model = pairs.assert_equals_one_process(outcome)
    expected = pairs.mean_metrics(model, outcome.start(), pairs.pairs(*HELD_OUT, seed=1), "dpo")
    found = {name: outcome.metrics[-1][f"eval_{name}"] for name in expected}
    assert found == pytest.approx({name: value.item() for name, value in expected.items()}, abs=1e-5, rel=1e-6)
    page = render_report([RunFiles.read(outcome.run)])
    assert all(title in page for title in ("Reward margin", "Reward accuracy", "of chosen replies", "of rejected"))


@cases(paired(2, "objective=dpo strategy=ring", method="lora", batch_size=2, steps=6, probe="scored_in_parts"))
def test_each_pair_is_scored_once_by_the_model_that_the_run_began_with(outcome):
    pairs.assert_equals_one_process(outcome)
    for seen in outcome.probed:
        # The last start is another run, which finds in its cache what the third start computed.
        assert (seen["scored"], set(seen["alive"])) == ([2, 2, 2, 1, 4], {0})


@sampled_cases(
    paired(2, "objective=dpo strategy=fsdp", probe="against_another_model"),
    paired(2, "objective=dpo strategy=zero3", method="lora", probe="against_another_model"),
    paired(2, "objective=dpo strategy=pipeline", probe="against_an_adapter"),
    paired(2, "objective=dpo strategy=ddp", method="lora", probe="against_an_adapter"),
)
def test_another_reference_is_freed_before_the_model_is_loaded(outcome, tmp_path):
    folder = outcome.run.with_name("reference model")
    frozen = reference.load(outcome.model, folder) if "adapter" in outcome.case.probe else reference.load(folder)
    pairs.assert_equals_one_process(outcome, frozen)
    assert abs(outcome.metrics[0]["reward_margin"]) > 1e-3
    assert [seen["alive"] for seen in outcome.probed] == [[0, 0]] * 2
    folder.rename(folder.with_name("gone"))
    assert any(launcher.export(outcome.run, tmp_path / "export").glob("*.safetensors"))


@slow_cases(
    paired(2, "objective=dpo strategy=ring", method="lora", steps=2, batch_size=7),
    paired(2, "objective=dpo objective.loss=ipo objective.beta=2 strategy=fsdp", steps=2, batch_size=7),
    paired(2, "objective=dpo objective.loss=hinge strategy=pipeline", steps=2, batch_size=7),
)
def test_dpo_equals_trls_trainer(outcome, tmp_path):
    trl = pytest.importorskip("trl")
    from tests.support.trl_pairs import pair_trainer

    case, settings = outcome.case, pairs.settings_of(outcome.case)[1]
    config = trl.DPOConfig(
        tmp_path,
        beta=settings.get("beta", 0.1),
        loss_type=[settings.get("loss", "sigmoid")],
        per_device_train_batch_size=len(case.pairs),
        max_steps=case.steps,
        learning_rate=case.learning_rate,
        **{"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1},
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True},
    )
    model, frozen = outcome.start(), None if outcome.adapter else outcome.start()
    trainer = pair_trainer(model, config, pairs.pairs(*case.pairs), ref_model=frozen)
    trainer.train()
    for found, theirs in zip(outcome.metrics, trainer.state.log_history, strict=False):
        assert found["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        assert found["reward_margin"] == pytest.approx(theirs["rewards/margins"], abs=1e-5)
        assert found["chosen_logp"] == pytest.approx(theirs["logps/chosen"], rel=1e-5)
    assert outcome.metrics[1]["loss"] != pytest.approx(outcome.metrics[0]["loss"], abs=1e-3)
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(model), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.whole_matrix
def test_a_published_model_learns_the_samples_preference_and_its_replies_show_it(tmp_path):
    name = launcher.load_recipe("quickstart-dpo").model.name
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("needs the hub")
    finished = command.run("train", "quickstart-dpo", f"output.dir={tmp_path}", "--cpu-ranks", 2)
    assert finished.returncode == 0, finished.stderr
    last = tiny.read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert (last["eval_reward_accuracy"], last["eval_reward_margin"] > 1) == (1, True)
    model = reference.load(name, tmp_path / "model").eval()

    def reply(question):
        turns = [{"role": "user", "content": question}]
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        return model.generate(**asked, max_new_tokens=40, do_sample=False)[0, asked["input_ids"].shape[1] :]

    unseen = ["What is a volcano?", "Who was Marie Curie?", "Why is the sky blue?", "What do owls eat?"]
    tuned = list(map(reply, unseen))
    with model.disable_adapter():
        before = list(map(reply, unseen))
    assert sum(map(len, tuned)) < 0.7 * sum(map(len, before))
    assert all(len(one) > 4 and one[-1] == tokenizer.eos_token_id for one in tuned)
