"""`train.best_by`: the key, the rule for the best step and for patience, and a begun run whose metric changes."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from launcher import BadInput, load_recipe
from launcher.preparation.rescoring import with_comparable_scores
from launcher.recipe.saved import decisive_settings, portable_yaml, without_local_paths
from launcher.recipe.scoring import Scoring
from launcher.runs.checkpoints.manifest import read_manifest
from launcher.runs.checkpoints.store import Checkpoint
from launcher.training.history import History
from tests.support.resuming import FIXTURES


def recipe(*overrides, file=None):
    return load_recipe(file, ["model.name=any", "data.path=a.csv", "data.eval_fraction=0.1", *overrides])


@pytest.mark.parametrize(
    ("overrides", "measured", "best_metric", "keeps_best"),
    [
        ([], [], None, False),
        (["train.metrics=json"], ["json"], None, False),
        (["train.best_by=number"], ["number"], "number", True),
        (["train.metrics=[json]", "train.best_by=/a.py:f", "output.keep_best=false"], ["json", "/a.py:f"], "f", False),
        (["train.metrics=[/a.py:f,json]", "train.best_by=f"], ["/a.py:f", "json"], "f", True),
        (["train.metrics=/a.py:f", "train.best_by=/a.py:f"], ["/a.py:f"], "f", True),
    ],
)
def test_the_metric_that_picks_the_step_is_measured_and_its_step_is_kept(overrides, measured, best_metric, keeps_best):
    made = recipe(*overrides)
    assert (made.train.measured_metrics, made.train.best_metric, made.keeps_best) == (measured, best_metric, keeps_best)
    assert decisive_settings(made) == decisive_settings(recipe())


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("train.best_by=eval_loss", r"train.best_by='eval_loss' \(in the command line\).* Did you mean loss\?"),
        ("train.metrics=a.py:score train.best_by=scor", r"Did you mean score\?"),
        ("train.metrics=[json,exact]", r"train.metrics=.* there is no metric 'exact'"),
        ("train.best_by=a.py", "needs the name of a function"),
        (
            "~data.eval_fraction train.metrics=json",
            "train.metrics scores replies to held-out .* add data.eval_fraction",
        ),
        ("~data.eval_fraction train.best_by=json", "train.best_by scores replies to held-out"),
    ],
)
def test_a_mistake_is_named(overrides, complaint):
    with pytest.raises(BadInput, match=complaint):
        recipe(*overrides.split())


def test_a_functions_file_is_beside_its_recipe_and_a_model_card_shows_only_its_name(tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {metrics: [json, 'code/a.py:f'], best_by: 'b.py:g'}")
    made = recipe(file=tmp_path / "mine.yaml")
    assert made.train.measured_metrics == ["json", f"{tmp_path}/code/a.py:f", f"{tmp_path}/b.py:g"]
    shown = without_local_paths(portable_yaml(made))
    assert str(tmp_path) not in shown and "- a.py:f\n" in shown and "best_by: b.py:g\n" in shown


@pytest.mark.parametrize(
    ("losses", "scores", "best", "last"),
    [
        ([5, 4, 3, 2, 1], [0.1, 0.9, 0.5, 0.8, 1.0], 2, 4),
        ([1, 2, 3, 4, 5], [-5, -4, -3, -2, -1], 5, 5),
        ([5, 4, 3, 4, 5, 1], [0, 0, 0, 0, 0, 1], 3, 5),  # While the metric ties, a lower loss is progress.
        ([2, 1, 1, 1, 1], [0.1 + 0.2, 0.3, 0.3, 0.3, 0.3], 2, 4),
        ([1, 1, 1, 2, 1, 1, 1], [None, None, None, -1, None, None, 1], 4, 6),
    ],
)
def test_the_highest_score_is_best_and_patience_counts_from_there(losses, scores, best, last):
    made = recipe("train.best_by=number", "train.patience=2")
    history = History(SimpleNamespace(recipe=made, scoring=Scoring.of(made), resumed=None, best_step=None))
    for step, (loss, score) in enumerate(zip(losses, scores, strict=True), 1):
        history.add(step, {"eval_loss": loss, "eval_number": score})
        if history.is_out_of_patience:
            break
    assert (history.best, step) == (best, last)


@pytest.fixture
def resumed(tmp_path):
    """Return a function that resumes a run at step 2 of `steps`, and returns the scores that the run goes on with."""
    path = shutil.copytree(FIXTURES / "format-2/first/checkpoints/step-00000002", tmp_path / "step")
    checkpoint = Checkpoint(path, read_manifest(path))

    def resume(before, now, steps=4):
        scoring = Scoring.of(recipe(*before.split()))
        history = {"scoring": scoring, "scores": {name: {2: 0.5} for name in scoring.metrics}, "evaluations": {2: 1.0}}
        begun = replace(checkpoint, manifest=checkpoint.manifest.model_copy(update=history)) if before else checkpoint
        return with_comparable_scores(begun, recipe(*now.split()), steps).manifest.scores

    return resume


def test_a_begun_run_may_change_its_metric_and_keeps_the_scores_that_still_compare(resumed, caplog):
    assert resumed("", "train.best_by=number") == {}  # A checkpoint from before there were task metrics.
    assert resumed("train.metrics=json", "train.best_by=json", steps=2) == {"json": {2: 0.5}}
    assert "was loss, and is now json. It chooses among the checkpoints that are left" in caplog.text
    assert resumed("train.metrics=json", "train.metrics=json train.max_new_tokens=8") == {}


@pytest.mark.parametrize(
    ("before", "now", "steps", "complaint"),
    [
        ("train.best_by=json", "", 4, "picks its best step by json, and the command no longer says so"),
        ("train.best_by=json", "train.best_by=json train.max_new_tokens=8", 4, "Add train.max_new_tokens=256"),
        ("train.best_by=json", "train.best_by=number", 2, "has taken its last step, and did not measure number"),
        ("", "train.best_by=number", 2, "has no score to go by"),
    ],
)
def test_a_change_that_would_pick_a_step_unsoundly_is_refused(resumed, before, now, steps, complaint):
    with pytest.raises(BadInput, match=complaint):
        resumed(before, now, steps)
