"""scripts/gpu-check goes on after any failure, and resumes. .ci/run rehearses its real sections."""

import json
import os
import time
from pathlib import Path

import pytest

from launcher import BadInput
from scripts.gpu_check import sections
from scripts.gpu_check.results import Results
from scripts.gpu_check.rig import Missed, Skipped
from tests.support.cases import ROOT
from tests.support.fork_server import warm_starts


def troubled(rig):
    """A section in which everything goes wrong until the file `mended` exists."""

    def check(name, fault):
        def run():
            with (rig.folder / "ran").open("a") as ran:
                print(name, file=ran)
            if not (rig.folder / "mended").exists():
                fault()
            return {"answer": 42}

        return run

    def throw(error):
        raise error

    faults = {
        "raises": lambda: throw(KeyError(f"{rig.folder}/a bug")),
        "crashes": lambda: os.kill(os.getpid(), 11),
        "hangs": lambda: time.sleep(1000),
        "misses": lambda: throw(Missed("too slow", {"error": float("nan")})),
        "cannot run": lambda: throw(Skipped("no such card")),
        "passes": lambda: None,
    }
    return {name: check(name, fault) for name, fault in faults.items()}


def run_section(folder, monkeypatch, checks="troubled", seconds=600):
    monkeypatch.chdir(ROOT)
    monkeypatch.setitem(sections.SECTIONS, "trial", sections.Section(f"{__name__}:{checks}"))
    monkeypatch.setattr(sections, "_SLOW_CPU_SECONDS", 10)
    results = Results.open(folder / "results.json", [])
    results.reopen("trial", forget_passed=False)
    with warm_starts():
        sections.Session(results, [], folder, time.monotonic() + seconds, False).run_section("trial")
    return results


@pytest.mark.slow
@pytest.mark.timed
def test_it_records_each_kind_of_failure_goes_on_and_then_repeats_only_those(tmp_path, monkeypatch):
    assert not run_section(tmp_path, monkeypatch).all_passed(["trial"])
    checks = json.loads((tmp_path / "results.json").read_text())["sections"]["trial"]["checks"]
    assert {name: (check["status"], check.get("reason")) for name, check in checks.items()} == {
        "raises": ("failed", "'a bug'"),
        "crashes": ("failed", "a rank exited with code -11"),
        "hangs": ("failed", "it hung for 10 s"),
        "misses": ("failed", "too slow"),
        "cannot run": ("skipped", "no such card"),
        "passes": ("passed", None),
    }
    assert "Traceback" in checks["raises"]["logs"][0] and checks["misses"]["figures"] == {"error": "NaN"}

    (tmp_path / "ran").unlink()
    (tmp_path / "mended").touch()
    assert run_section(tmp_path, monkeypatch).all_passed(["trial"])
    assert (tmp_path / "ran").read_text().split() == ["raises", "crashes", "hangs", "misses"]


@pytest.mark.slow
@pytest.mark.timed
def test_a_section_that_cannot_start_or_runs_out_of_time_is_left_for_the_next_run(tmp_path, monkeypatch):
    broken = run_section(tmp_path, monkeypatch, checks="missing")
    assert "has no attribute 'missing'" in broken.section("trial")["checks"]["starting"]["logs"][0]
    late = run_section(tmp_path, monkeypatch, seconds=0)
    assert not late.all_passed(["trial"]) and "Not finished: trial" in late.summary(["trial"])


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"cards": ["H100"], "sections": {}}', "has the results of H100"), ("[1]", "not a results file"), ("", "not a")],
)
def test_another_file_is_not_overwritten(tmp_path, text, message):
    (file := tmp_path / "results.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        Results.open(file, [])
    assert file.read_text() == text


def test_a_file_that_cannot_be_written_is_refused_before_any_check():
    with pytest.raises(BadInput, match="cannot write"):
        Results.open(Path("/no/such/folder/results.json"), [])


def test_a_figure_that_is_not_a_number_is_kept_as_text(tmp_path):
    (path := tmp_path / "results.json").write_text('{"cards": [], "sections": {}, "error": NaN}')
    assert Results.open(path, []).content["error"] == "NaN"
