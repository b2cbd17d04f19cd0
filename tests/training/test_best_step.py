"""A run whose evaluation loss turns upward stops early, and its result is its best step."""

import copy
import signal
import sys

import pytest
import torch

import launcher
from launcher import BadInput, load_recipe
from tests.support import command, reference, tiny
from tests.support.cases import slow_cases
from tests.support.outcomes import Case, Inputs

HELD_OUT = (30, 12, 25)
EARLY = "train.eval_every=1 train.patience=3 output.keep=1"


def overfitting(overrides, method="full", **changes):
    return Case(2, overrides, method=method, **{"steps": 20, "eval_sizes": HELD_OUT, "learning_rate": 0.5} | changes)


def in_one_process(outcome):
    """Gives each step's evaluation loss and weights, until three in a row bring no lower loss."""
    model, losses, weights = outcome.start(), [], []
    for documents in outcome.steps():
        reference.train(model, [documents], torch.optim.SGD(model.parameters(), 0.5))
        losses.append(reference.mean_loss(model, tiny.documents(*HELD_OUT, seed=1)).item())
        weights.append(reference.trainable(model))
        if min(losses) not in losses[-3:]:
            break
    return losses, weights


def assert_ends_with_its_best_step(outcome, tmp_path):
    losses, weights = in_one_process(outcome)
    assert (losses.index(min(losses)) + 1, len(losses)) == (4, 7)
    assert [line["eval_loss"] for line in outcome.metrics] == pytest.approx(losses, abs=1e-5)
    assert sorted(path.name for path in (outcome.run / "checkpoints").iterdir()) == ["step-00000004", "step-00000007"]
    torch.testing.assert_close(reference.trainable(outcome.result()), weights[3], atol=1e-5, rtol=0)
    assert "for 4 of 20 steps" in (outcome.run / "model" / "README.md").read_text()
    for at, (options, step) in enumerate([({}, 4), ({"best": True}, 4), ({"last": True}, 7)]):
        exported = copy.copy(outcome)
        exported.run = launcher.export(outcome.run, tmp_path / str(at) / "model", **options).parent
        torch.testing.assert_close(reference.trainable(exported.result()), weights[step - 1], atol=1e-5, rtol=0)
    (listed,) = launcher.list_runs(outcome.run)
    assert (listed["state"], listed["step"], listed["best_step"]) == ("done", 7, 4)


@slow_cases(overfitting(f"strategy=zero3 {EARLY}"), overfitting(f"strategy=ring {EARLY}", "lora"))
def test_it_stops_early_and_exports_the_best_or_the_last(outcome, tmp_path):
    assert_ends_with_its_best_step(outcome, tmp_path)


KILLED_AT_STEP_6 = """
import os, sys, launcher
launcher.train(None, sys.argv[1:], cpu_ranks=2, on_step=lambda event: event.step == 6 and os.kill(os.getpid(), 9))
"""


@pytest.mark.slow
def test_also_when_killed_past_its_best_step_and_resumed_on_another_layout(tmp_path):
    outcome, overrides = Inputs(tmp_path).prepare(overfitting(f"{EARLY} output.save_every=1"), tmp_path / "case")
    killed = command.run(KILLED_AT_STEP_6, *overrides, "strategy=fsdp", program=[sys.executable, "-c"])
    assert (killed.returncode, len(outcome.metrics)) == (-signal.SIGKILL, 5), killed.stderr
    assert launcher.list_runs(outcome.run)[0]["reason"] == "killed"
    resumed = command.run("train", *overrides, "strategy=pipeline", "--cpu-ranks", 3)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step 5" in resumed.stderr and "Stopped early, after step 7 of 20" in resumed.stderr
    assert_ends_with_its_best_step(outcome, tmp_path)
    assert "already finished" in command.run("train", *overrides, "--cpu-ranks", 1).stderr
    more_patient = command.run("train", *overrides, "train.patience=5", "--cpu-ranks", 1)
    assert "The result is step 9" in more_patient.stderr and len(outcome.metrics) == 14


@slow_cases(overfitting("strategy=ddp train.evals_per_epoch=2", steps=7))
def test_unasked_it_keeps_no_best_step_and_says_so(outcome, tmp_path):
    assert [line["step"] for line in outcome.metrics if "eval_loss" in line] == [2, 3, 5, 6, 7]
    with pytest.raises(BadInput, match=r"was 3, and its checkpoint was not kept\. Train with output\.keep_best=true"):
        launcher.export(outcome.run, tmp_path / "best", best=True)


@pytest.mark.parametrize("asked", ["train.patience=2", "output.keep_best=true"])
def test_it_needs_data_for_evaluation(asked):
    with pytest.raises(BadInput, match="goes by the evaluation loss"):
        load_recipe(None, ["model.name=any", "data.path=a.csv", asked])
