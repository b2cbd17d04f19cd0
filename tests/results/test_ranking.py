"""`shardfit runs` and `shardfit report` on a sweep. The run folders are written here, with figures chosen by hand."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import launcher
from launcher import BadInput
from launcher.cli.main import app
from launcher.recipe.saved import decisive_settings
from launcher.runs.folder import RunFolder
from tests.reporting.test_reporting import Page
from tests.support import tiny
from tests.support.resuming import FIXTURES

HELD_OUT = {"examples": "some rows", "tokens": "their tokens"}
BY_NUMBER = {"train.best_by": "number"}


@pytest.fixture
def write_run(tmp_path):
    def write(name, losses, scores=(), values=(), result=None, held_out=HELD_OUT, is_swept=True, metric="number"):
        """Write a run with an evaluation at each step. `result` is the step of its model, or None if it was killed."""
        recipe = launcher.load_recipe({"model.name": "org/model", "data.eval_fraction": 0.1}, dict(values))
        recipe = recipe.model_copy(update={"variant": (f"run={name}",) if is_swept else ()})
        folder = RunFolder(tmp_path / "sweep" / name)
        folder.path.mkdir(parents=True)
        folder.claim(recipe, decisive_settings(recipe), {}, len(losses), held_out=held_out)
        shutil.copy(FIXTURES / "format-1/run/plan.json", folder.path)
        for step, loss in enumerate(losses, 1):
            line = {"step": step, "loss": 1.0, "lr": 1e-4, "tokens": 10, "seconds": 1.0, "eval_loss": loss}
            line |= {f"eval_{metric}": scores[step - 1]} if scores else {}
            folder.add_metrics(line | ({f"base_eval_{metric}": 0.125} if scores and step == 1 else {}))
        if result:
            folder.finish(result)
        return folder.path

    return write


def write_replies(run, step, scores, text="reply"):
    (run / "replies").mkdir(exist_ok=True)
    lines = [
        {"place": f"/data/a.csv:{n}", "prompt": f"ask {n}", "expected": f"right {n}", "reply": f"{text} {n}"}
        | {"is_cut": False, "scores": {"number": score}}
        for n, score in enumerate(scores)
    ]
    tiny.write_jsonl(run / "replies" / f"step-{step}.jsonl", lines)


def ranks(folder):
    return [(run["name"].removeprefix("run="), run["rank"]) for run in launcher.list_runs(folder)]


def printed(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_a_sweep_is_sorted_by_the_metric_of_each_runs_result_and_only_a_finished_run_wins(write_run, tmp_path):
    write_run("killed", [0.1, 0.1], [1.0, 1.0], BY_NUMBER)
    write_run("lowest-loss", [0.2, 0.2], [0.25, 0.25], BY_NUMBER, result=1)
    write_run("lost-its-peak", [1.0, 1.0], [0.9, 0.5], BY_NUMBER | {"output.keep_best": False}, result=2)
    write_run("kept-its-peak", [2.0, 1.0], [0.75, 0.0], BY_NUMBER, result=1)
    runs = json.loads(printed("runs", tmp_path, "--json"))["runs"]
    assert [(run["name"], run["rank"], run["is_winner"], run["score"], run["best_step"]) for run in runs] == [
        ("run=kept-its-peak", 1, True, 0.75, 1),
        ("run=lost-its-peak", 2, False, 0.5, 1),
        ("run=lowest-loss", 3, False, 0.25, 1),
        ("run=killed", None, False, 1.0, 1),
    ]
    assert (runs[0]["metrics"], runs[0]["best_eval_loss"], runs[0]["result_step"]) == ({"number": 0.75}, 2.0, 1)
    _, first, *_, last = printed("runs", tmp_path).splitlines()
    assert first.split()[:9] == ["run=kept-its-peak", "done", "1", "winner", "number", "0.7500", "at", "step", "1"]
    assert last.startswith("Winner so far of 3 runs by number: run=kept-its-peak, with 0.7500 at step 1.")
    assert last.endswith("That leaves out 1 unfinished run.")


def test_by_default_the_lowest_loss_wins_also_among_runs_that_were_started_one_by_one(write_run, tmp_path):
    for name, loss in (("a", 0.3), ("b", 0.1), ("c", 0.2)):
        write_run(name, [0.05, loss], result=2, is_swept=False, held_out=None)  # As an earlier release wrote them.
    assert ranks(tmp_path) == [("b", 1), ("c", 2), ("a", 3)]


def test_a_tie_goes_to_the_lower_loss_if_the_losses_compare_and_is_otherwise_shared(write_run, tmp_path):
    write_run("a", [0.2], [0.1 + 0.2], BY_NUMBER, result=1)
    write_run("b", [0.1], [0.3], BY_NUMBER, result=1)
    assert ranks(tmp_path) == [("b", 1), ("a", 2)]
    write_run("c", [0.0], [0.2], BY_NUMBER, result=1, held_out=HELD_OUT | {"tokens": "of another tokenizer"})
    assert ranks(tmp_path) == [("a", 1), ("b", 1), ("c", 3)]


@pytest.mark.parametrize(
    ("shared", "odd", "difference"),
    [
        ({}, {"held_out": {"examples": "other rows", "tokens": "others"}}, "held-out data"),
        ({}, {"held_out": HELD_OUT | {"tokens": "others"}}, "tokenization"),
        ({}, {"values": {"objective": "simpo"}}, "objective"),
        ({"objective": "dpo"}, {"values": {"objective.beta": 0.5}}, "objective"),
        ({"objective": "dpo"}, {"values": {"model.name": "org/other-reference"}}, "objective"),
        ({}, {"values": BY_NUMBER}, "train.best_by"),
        (BY_NUMBER, {"held_out": {"examples": "other rows", "tokens": "others"}}, "held-out data"),
        (BY_NUMBER, {"values": {"train.max_new_tokens": 8}}, "train.max_new_tokens"),
    ],
)
def test_a_run_whose_figure_measures_something_else_is_not_ranked(write_run, tmp_path, shared, odd, difference):
    write_run("odd", [0.0], [1.0], result=1, **odd | {"values": shared | odd.get("values", {})})
    write_run("a", [0.2], [0.25], shared, result=1)
    write_run("b", [0.1], [0.5], shared, result=1)
    assert ranks(tmp_path) == [("b", 1), ("a", 2), ("odd", None)]
    assert f"not ranked: its {difference} differs" in printed("runs", tmp_path)


def test_a_metric_compares_objectives_but_not_two_versions_of_a_function(write_run, tmp_path):
    by_function = {"train.best_by": f"{tmp_path}/mine.py:score"}
    (tmp_path / "mine.py").write_text("score = 1")
    write_run("sft", [0.1], [0.25], by_function, result=1, metric="score")
    write_run("dpo", [0.6], [0.5], by_function | {"objective": "dpo"}, result=1, metric="score")
    (tmp_path / "mine.py").write_text("score = 100")
    write_run("edited", [0.1], [50], by_function, result=1, metric="score")
    assert ranks(tmp_path) == [("dpo", 1), ("sft", 2), ("edited", None)]


def test_each_folder_has_its_own_winner_and_a_lone_run_has_none(write_run, tmp_path):
    write_run("one/a", [0.2], result=1)
    write_run("one/b", [0.1], result=1)
    write_run("two/a", [0.3], result=1)
    write_run("two/killed", [0.0])
    write_run("three/a", [0.0], result=1)
    assert ranks(tmp_path / "sweep") == [
        ("one/b", 1),
        ("one/a", 2),
        ("two/a", 1),
        ("two/killed", None),
        ("three/a", None),
    ]


@pytest.mark.parametrize(("right", "is_clear"), [(2, False), (15, True)])
def test_a_lead_that_may_be_chance_is_called_that(write_run, tmp_path, right, is_clear):
    for name, count in (("a", right), ("b", 1)):
        run = write_run(name, [0.1], [count / 20], BY_NUMBER, result=1)
        write_replies(run, 1, [1] * count + [0] * (20 - count))
    lead = launcher.list_runs(tmp_path)[0]["lead"]
    assert (lead["over"], lead["mean"], lead["is_clear"]) == ("run=b", pytest.approx((right - 1) / 20), is_clear)
    assert ("may be chance" not in printed("runs", tmp_path)) == is_clear


def test_a_report_on_a_sweeps_folder_plots_the_metric_and_lists_the_worst_replies_as_text(write_run, tmp_path):
    attack = "<script>alert(1)</script>{{7}}"
    loser = write_run("a", [0.1, 0.1], [0.25, 0.25], BY_NUMBER, result=1)
    winner = write_run("b", [0.2, 0.1], [0.75, 0.5], BY_NUMBER, result=1)
    (write_run("queued", []) / "plan.json").unlink()
    write_replies(loser, 1, [0] * 30, text="long " * 1000)
    write_replies(winner, 0, [0] * 4, text="base")
    write_replies(winner, 1, [1, 0.5, None, 0], text=attack)
    write_replies(winner, 2, [0] * 4, text="later")

    file = launcher.report(tmp_path / "sweep")
    assert file == tmp_path / "sweep" / "report.html"
    page = Page(file.read_text())
    texts = [text for text in page.texts if text]
    assert "script" not in [tag for tag, _ in page.tags]
    assert "Winner of 2 runs by number: run=b, with 0.7500 at step 1." in texts
    assert {"run=b, step 0: 0.125", "run=b, step 1: 0.75", "run=b, step 2: 0.5", "run=a, step 2: 0.25"} <= set(texts)
    of_the_winner = texts[texts.index("Before training") + 1 : texts.index("Worst replies of run=a")]
    assert of_the_winner == [
        *("0", "ask 3", "a.csv:3", f"{attack} 3", "right 3", "base 3"),
        *("0.5", "ask 1", "a.csv:1", f"{attack} 1", "right 1", "base 1"),
    ]
    assert "10 of 30 replies" in texts and sum("[3,502 characters left out]" in text for text in texts) == 10


def test_a_report_says_when_no_reply_is_wrong_and_when_a_folder_has_no_run(write_run, tmp_path):
    run = write_run("a", [0.1], [1.0], {"train.metrics": "number"})
    write_replies(run, 1, [1, 1])
    assert "All 2 replies score 1." in launcher.report(run).read_text()
    with pytest.raises(BadInput, match="not the folder of a run that has begun, or of a sweep"):
        launcher.report(run / "replies")
