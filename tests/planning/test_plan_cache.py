"""A repeated `shardfit plan` gives the same answer without planning, until anything changes that it depends on."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import launcher
from launcher.cli.main import app
from launcher.places import cache_folder
from tests.support import command, tiny
from tests.support.gpus import card


@pytest.fixture
def ask(chat_model, tmp_path, monkeypatch):
    """Gives the exit code, what was printed, and whether it had to be planned."""
    model, calls, plan = shutil.copytree(chat_model, tmp_path / "model"), [], launcher.plan
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9, 9))
    monkeypatch.setattr(launcher, "plan", lambda *args, **flags: calls.append(1) or plan(*args, **flags))

    def run(*more):
        calls.clear()
        result = CliRunner().invoke(
            app, ["plan", f"model.name={model}", f"data.path={data}", *more], catch_exceptions=False
        )
        return result.exit_code, result.stdout, result.stderr, bool(calls)

    return run


@pytest.mark.parametrize(("more", "code"), [([], 0), (["--json"], 0), (["strategy=ddp", "--memory-limit", "1MiB"], 3)])
def test_a_plan_or_a_refusal_is_given_again_word_for_word(ask, more, code):
    first, second = (ask("--gpus", "1xH100", *more) for _ in range(2))
    assert (first[0], first[3], second[3]) == (code, True, False)
    assert first[:3] == second[:3]


def test_whatever_it_was_made_from_is_watched(ask, tmp_path, monkeypatch):
    def planned(*more):
        _, printed, _, is_new = ask("--gpus", "1xH100", "--json", *more)
        assert is_new
        return json.loads(printed)

    before = planned()
    assert planned("method.rank=4")["trainable_parameters"] < before["trainable_parameters"]
    assert planned("--gpus", "1xT4")["precision"] == "fp16"
    tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9, 8))
    assert planned()["longest_row"] == 17
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    assert planned()["parameters"] < before["parameters"]
    monkeypatch.setenv("SHARDFIT_RUNS", str(tmp_path))
    assert planned()["disk"][0]["path"] == str(tmp_path)
    for file in cache_folder().glob("plans/*"):
        file.write_text("{")
    planned()


def test_memory_that_another_program_takes_is_noticed(ask, install_cards, monkeypatch):
    monkeypatch.setattr("launcher.jobs.plan_cache.usable_host_bytes", lambda: (2**34, ""))
    install_cards(card("GPU-a"))
    assert [ask()[3], ask()[3]] == [True, False]
    install_cards(card("GPU-a", used=1))
    assert ask()[3]


@pytest.mark.slow
def test_a_repeated_plan_and_the_list_of_runs_import_no_torch():
    def imported(*words):
        return command.run(*words, program=command.NAMING_SLOW_IMPORTS).stdout.splitlines()[-1]

    assert [imported("plan", "long-context-8k", "--gpus", "1xH100") for _ in range(2)] == [
        "['torch', 'transformers']",
        "[]",
    ]
    assert imported("runs") == "[]"
