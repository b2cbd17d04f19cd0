"""A run's evaluations begin before its first step, and a run that has begun keeps the examples that it held out."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import launcher
from launcher.data.holding_out import split_documents
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from launcher.results.opening import recipe_of
from tests.support import reference, results, tiny
from tests.support.resuming import FIXTURES


@pytest.mark.slow
def test_the_first_line_has_the_loss_before_training(here):
    run = results.train("model.name=base", "output.dir=run", "train.eval_every=1")
    first, second = tiny.read_jsonl(run / "metrics.jsonl")
    expected = results.loss_of(reference.load("base"), AutoTokenizer.from_pretrained("base"))
    assert first["base_eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert first["eval_loss"] == pytest.approx(second["loss"], abs=1e-5) and "base_eval_loss" not in second
    assert f"evaluation, step 0: {expected:.4g}"[:-1] in render_report([RunFiles.read(run)])


@pytest.mark.parametrize("release", ["format-1-b669aee", "format-2"])
def test_a_stored_run_keeps_its_way_of_holding_out_and_of_splitting_text(here, monkeypatch, release):
    monkeypatch.chdir(stored := shutil.copytree(FIXTURES / release, here / "stored"))
    monkeypatch.setenv("SHARDFIT_RUNS", str(stored / "runs"))
    case = json.loads((stored / "commands.json").read_text())["chat"]
    checkpoint = next((stored / case["run"]).glob("checkpoints/step-*"))
    evaluated, job = recipe_of(str(checkpoint), []), results.prepare(*case["overrides"])
    assert job.resumed
    for recipe in (evaluated, job.recipe):
        assert (recipe.data.hold_out, recipe.data.start_each_piece) == ("by_seed", False)
    fresh = results.prepare(*case["overrides"], "output.dir=fresh", "data.eval_path=null", "data.eval_fraction=0.3")
    assert fresh.recipe.data.hold_out == "by_content"
    reseeded = launcher.load_recipe(None, ["model.name=base", "data.eval_fraction=0.3", "train.seed=5"])
    splits = [split_documents(fresh.corpus, None, recipe).held_out.tolist() for recipe in (fresh.recipe, reseeded)]
    assert splits[0] == splits[1]


@pytest.mark.slow
def test_evaluate_finds_the_held_out_rows_in_data_that_has_grown_unless_they_were_drawn(here):
    rows = [{"prompt": f"q {n}", "completion": "a"} for n in range(12)]
    words = ["model.name=base", "data.path=rows.jsonl", "data.eval_fraction=0.3", "train.steps=1"]
    tiny.write_jsonl(here / "rows.jsonl", rows)
    hashed, drawn = (
        launcher.train(None, [*words, f"data.hold_out={way}"], cpu_ranks=1) for way in ("by_content", "by_seed")
    )
    tiny.write_jsonl(here / "rows.jsonl", rows[::-1] * 2)
    assert launcher.evaluate(hashed, cpu_ranks=1)["loss"] == pytest.approx(results.reported_loss(hashed), abs=1e-5)
    with pytest.raises(launcher.BadInput, match="it is not known which"):
        launcher.evaluate(drawn, cpu_ranks=1)
