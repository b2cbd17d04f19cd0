"""`shardfit runs` without SLURM, and the names of a sweep's runs."""

import json
import os
import shutil
from contextlib import suppress

import pytest
from typer.testing import CliRunner

import launcher
from launcher import RunFailed, Stopped
from launcher.cli.main import app
from launcher.recipe.sweep import sweep
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock
from tests.support import tiny
from tests.support.resuming import FIXTURES


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "train-0000000a"))


def state(folder):
    (run,) = launcher.list_runs(folder.path.parent)
    return run["state"], run["reason"]


def test_a_run_shows_its_progress_and_how_it_ended(folder):
    (run,), lines = launcher.list_runs(folder.path), tiny.read_jsonl(folder.metrics)
    assert (run["step"], run["steps"], run["loss"], run["job"]) == (2, 5, lines[1]["loss"], None)
    assert run["seconds_left"] == pytest.approx(1.5 * (lines[0]["seconds"] + lines[1]["seconds"]))
    with RunLock() as lock:
        lock.acquire(folder.path)
        assert state(folder) == ("running", None)
        left_behind = (folder.path / ".owner").read_text()
    (folder.path / ".owner").write_text(left_behind)
    assert state(folder) == ("failed", "killed")
    for error, expected in (
        (RunFailed("no room\nat all"), ("failed", "no room")),
        (Stopped("SIGINT"), ("stopped", "by SIGINT")),
    ):
        with suppress(launcher.ShardfitError), folder.recording_an_early_end():
            raise error
        assert state(folder) == expected
    folder.finish(5)
    assert state(folder) == ("done", None)


def test_a_run_on_another_host_is_alive_while_it_beats(folder):
    (folder.path / ".lock").touch()
    (folder.path / ".owner").write_text(json.dumps({"kernel": "another"}))
    assert state(folder) == ("running", None)
    os.utime(folder.path / ".owner", (0, 0))
    assert state(folder) == ("failed", "killed")


def test_a_damaged_run_does_not_hide_the_others(folder):
    (shutil.copytree(folder.path, folder.path.with_name("broken")) / "run.json").write_text("{")
    assert ["damaged" in run["reason"] for run in launcher.list_runs(folder.path.parent)] == [False, True]


def test_a_sweeps_runs_are_named_by_their_values_in_the_list_and_in_the_report(folder, tmp_path):
    stored = json.loads((folder.path / "run.json").read_text())
    settings = stored["settings"]
    other = RunFolder(shutil.copytree(folder.path, folder.path.with_name("train-0000000b")))
    other.write_json("run.json", stored | {"settings": settings | {"optimizer.lr": 0.5}})

    def names():
        listed = [run["name"] for run in launcher.list_runs(tmp_path)]
        CliRunner().invoke(app, ["report", str(folder.path), str(other.path), "--to", str(tmp_path / "page.html")])
        table, page = CliRunner().invoke(app, ["runs", str(tmp_path)]).stdout, (tmp_path / "page.html").read_text()
        assert all(name in page and name in table for name in listed) and "0000000a" not in page
        return listed

    assert names() == ["optimizer.lr=0.002", "optimizer.lr=0.5"]  # As for runs that do not know their sweep.
    settings = folder.record()["settings"]  # As this release stores them.
    for one, recipe in zip((folder, other), sweep("train", [], ["model.name=a", "strategy=ddp,fsdp"]), strict=True):
        one.claim(recipe, settings, {}, 5)
        one.claim(launcher.load_recipe(None, ["model.name=a"]), settings, {}, 5)  # As the job that was submitted does.
    assert names() == ["strategy=ddp", "strategy=fsdp"]


def test_the_report_shows_replies_as_text_and_a_loss_for_each_source(folder):
    folder.write_json("samples.json", {"samples": [{"prompt": "<b>Why?", "before": "Old.", "after": "New."}]})
    line = tiny.read_jsonl(folder.metrics)[-1]
    folder.add_metrics(line | {"step": 3, "eval_loss": 2.0, "eval_loss/a.csv": 1.0})
    assert CliRunner().invoke(app, ["report", str(folder.path)]).exit_code == 0
    page = (folder.path / "report.html").read_text()
    assert "<td>&lt;b&gt;Why?</td><td>Old.</td><td>New.</td>" in page and "<small>a.csv</small>" in page


@pytest.mark.parametrize(
    ("record", "submitted", "in_slurm", "has_log", "expected"),
    [
        ({"job": "7"}, "7", "RUNNING", True, "running"),  # Requeued after a node failed.
        ({"job": "7", "stopped": "the time limit"}, None, "RUNNING", False, "running"),
        ({"job": "7", "stopped": "the time limit"}, None, "PENDING", False, "queued"),
        ({"job": "7", "stopped": "SIGINT"}, None, "RUNNING", False, "stopped"),  # In salloc's shell.
        ({"job": "7", "finished": True}, "7", "RUNNING", True, "done"),
        ({"job": "6", "stopped": "SIGTERM"}, "7", "FAILED", True, "failed"),
        ({"job": "6", "stopped": "SIGTERM"}, "7", None, True, "failed"),
        ({"job": "6", "stopped": "SIGTERM"}, "7", None, False, "stopped"),
        ({"job": "7"}, "7", "OUT_OF_MEMORY", True, "failed"),
    ],
)
def test_between_two_starts_slurm_has_the_last_word(
    folder, monkeypatch, record, submitted, in_slurm, has_log, expected
):
    monkeypatch.setattr("launcher.commands.runs.job_states", lambda: {"7": in_slurm} if in_slurm else {})
    folder.write_json("run.json", folder.record() | record)
    if submitted:
        (folder.path / ".job").write_text(submitted)
    if has_log:
        (folder.path / "slurm-7.log").touch()
    assert state(folder)[0] == expected
