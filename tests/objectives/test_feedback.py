"""KTO equals plain transformers in one process, on every layout."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from tests.support import feedback, pairs, reference
from tests.support.cases import WHOLE_MATRIX, in_whole_matrix, slow_cases
from tests.support.fork_server import warm_starts
from tests.support.outcomes import Case

STRATEGIES = ("ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses")
# Tied, windowed and hybrid.
MODELS = ("qwen", "mistral", "granite4")
METHODS = ("full", "lora", "qlora")
WEIGHTS = "objective.desirable_weight=1.5 objective.undesirable_weight=0.7"


def rated(overrides, architecture="llama", method="full", ranks=2, **options):
    options = {"rated": feedback.MIXED, "batch_size": 4, "learning_rate": 0.05} | options
    return Case(ranks, f"objective=kto {overrides}", architecture, method, **options)


def matrix():
    """Each strategy. The models take turns, except with WHOLE_MATRIX."""
    for (column, strategy), (place, model) in itertools.product(enumerate(STRATEGIES), enumerate(MODELS)):
        if WHOLE_MATRIX or place == column % 3:
            method = METHODS[(column // 2 + place) % 3]
            packing = bool((column + place) % 2)
            core = strategy == "ring"
            yield rated(f"strategy={strategy} {WEIGHTS}", model, method, packing=packing, core=core)


@slow_cases(*matrix())
def test_kto_equals_one_process(outcome):
    feedback.assert_equals_one_process(outcome)
    # The baseline is compared to within 1e-4, so one that was always 0 would have failed.
    assert max(line["kl_baseline"] for line in outcome.metrics) > 1e-3


@slow_cases(
    rated("strategy=fsdp", "bloom", packing=True),
    rated("strategy=ring", pairs=pairs.MIXED, rated=()),
    rated("strategy=ring method.vision=all", "gemma3", "lora", images=True, pairs=pairs.MIXED, rated=(), steps=2),
    *in_whole_matrix(
        rated("strategy=pipeline method.vision=all", "qwen3_vl", images=True, pairs=pairs.MIXED, rated=(), steps=2),
        rated("strategy=fsdp strategy.expert_parallel=2 objective.beta=0.3", "mixtral", "lora"),
        rated("strategy=ulysses train.micro_batch_size=3 train.recompute=full train.tile=true", "gemma3", "lora"),
        rated("strategy=fsdp", batch_size=3, ranks=3),
    ),
)
def test_other_models_layouts_and_data(outcome):
    feedback.assert_equals_one_process(outcome)


@slow_cases(rated("strategy=ddp model.rope_scaling={rope_type:dynamic,factor:3}", "short-rope", packing=True, steps=1))
def test_positions_that_follow_a_sequences_length_are_the_same_for_the_reference(outcome):
    (line,) = outcome.metrics
    assert [line[name] for name in ("desirable_reward", "undesirable_reward", "kl_baseline")] == pytest.approx(
        [0] * 3, abs=1e-5
    )


HELD_OUT = ((5, 8, True), (11, 2, False), (7, 7, False), (20, 5, True), (4, 30, True))


@slow_cases(rated("strategy=ring", method="lora", eval_sizes=HELD_OUT, probe="evaluated"))
def test_evaluation_in_the_run_and_after_it_and_the_report(outcome, tmp_path):
    model = feedback.assert_equals_one_process(outcome)
    held_out = feedback.with_mismatches(feedback.rows(*HELD_OUT, seed=1), outcome.case.max_length)
    expected = {name: value.item() for name, value in feedback.mean_metrics(model, outcome.start(), held_out).items()}
    feedback.assert_same_metrics(outcome.metrics[-1], expected, "eval_")
    feedback.assert_same_metrics(outcome.probed[0], expected)
    assert outcome.probed[0]["base_loss"] == pytest.approx(0.5, abs=1e-5)
    page = render_report([RunFiles.read(outcome.run)])
    assert all(title in page for title in ("of desirable replies", "of undesirable replies", "KL baseline"))
    assert "name: kto" in (launcher.export(outcome.run, tmp_path / "export") / "README.md").read_text()


@slow_cases(rated("strategy=ring", method="lora", batch_size=2, steps=6, probe="scored_in_parts"))
def test_each_row_and_mismatch_is_scored_once_and_the_run_resumes_on_other_layouts(outcome):
    feedback.assert_equals_one_process(outcome)
    for seen in outcome.probed:
        assert sum(seen["scored"][:4]) == len(feedback.MIXED)


@slow_cases(
    *in_whole_matrix(rated("strategy=fsdp", probe="against_another_model")),
    rated("strategy=ddp", method="lora", probe="against_an_adapter"),
)
def test_another_reference(outcome):
    folder = outcome.run.with_name("reference model")
    frozen = reference.load(outcome.model, folder) if "adapter" in outcome.case.probe else reference.load(folder)
    feedback.assert_equals_one_process(outcome, frozen)
    assert abs(outcome.metrics[0]["desirable_reward"]) > 1e-3


@slow_cases(
    rated(
        "strategy=fsdp data.shuffle=true optimizer.name=adamw optimizer.lr=0.003",
        method="lora",
        steps=6,
        probe="broken_once",
    )
)
def test_a_stopped_run_equals_the_unbroken_one(outcome):
    assert outcome.probed == [[(4, "SIGTERM", 75)]] * 2
    assert max(line["kl_baseline"] for line in outcome.metrics[4:]) > 0
    runs = (outcome.run, outcome.run.with_name("unbroken"))
    resumed, unbroken = (load_file(run / "model/adapter_model.safetensors") for run in runs)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@slow_cases(rated("strategy=zero3", batch_size=3, probe="collectives_in_steps"))
def test_ranks_issue_the_same_collectives_even_if_one_has_no_row(outcome):
    feedback.assert_equals_one_process(outcome)
    assert len(outcome.probed[0]) > 10
    assert outcome.probed[0] == outcome.probed[1]


@slow_cases(
    *(rated(f"strategy=ring {WEIGHTS}", method="lora", steps=steps, batch_size=7) for steps in (3, *in_whole_matrix(1)))
)
def test_kto_equals_trls_trainer_if_a_step_holds_every_row(outcome, tmp_path):
    trl = pytest.importorskip("trl")
    from tests.support.trl_pairs import rated_trainer

    case = outcome.case
    config = trl.KTOConfig(
        tmp_path,
        per_device_train_batch_size=len(case.rated),
        max_steps=case.steps,
        max_length=case.max_length,
        learning_rate=case.learning_rate,
        **feedback.settings_of(case),
        **{"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1},
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True},
    )
    model = outcome.start()
    trainer = rated_trainer(model, config, feedback.rows(*case.rated))
    trainer.train()
    for found, theirs in zip(outcome.metrics, trainer.state.log_history, strict=False):
        assert found["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        assert found["kl_baseline"] == pytest.approx(theirs["kl"], abs=1e-4)
        assert found["desirable_reward"] == pytest.approx(theirs["rewards/chosen"], abs=1e-5)
        assert found["undesirable_logp"] == pytest.approx(theirs["logps/rejected"], rel=1e-5)
    assert case.steps == 1 or outcome.metrics[-1]["kl_baseline"] > 0.01
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(model), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_ruined_model_is_not_written_though_its_loss_is_bounded(chat_model, tmp_path):
    rows = [{"prompt": f"q {n}", "completion": f"a {n}", "label": n % 2 == 0} for n in range(4)]
    recipe = {"model.name": chat_model, "objective": "kto", "method": "full", "output.dir": tmp_path / "run"}
    recipe |= {"train.steps": 2, "train.batch_size": 2, "optimizer": {"lr": 3, "warmup": 0, "schedule": "constant"}}
    with warm_starts(), pytest.raises(launcher.RunFailed, match="cross-entropy on desirable replies went from"):
        launcher.train(recipe, data=rows, cpu_ranks=1)
    assert not (tmp_path / "run" / "model").exists()
