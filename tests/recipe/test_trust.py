"""A recipe's `file.py:function` runs only if the user named it, or trusts the recipe."""

import shlex
import subprocess

import pytest
from typer.testing import CliRunner

import launcher
from launcher import BadInput, load_recipe
from launcher.cli.main import app
from launcher.recipe.sweep import sweep
from launcher.recipe.trust import check_code_may_run
from tests.support import results, tiny

REFUSED = (
    r"train\.metrics \(in .*tune\.yaml, line 3\) would run the Python code in .*team/scoring\.py.*--trust-recipe-code"
)


@pytest.fixture
def recipe(tmp_path, chat_model, monkeypatch):
    """A recipe whose metric's file leaves a mark if it is ever run."""
    team = tmp_path / "team"
    team.mkdir()
    (team / "scoring.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef score(completions): ...")
    tiny.write_jsonl(team / "chats.jsonl", results.CHATS)
    (team / "tune.yaml").write_text(
        f"model: {{name: {chat_model}}}\n"
        "data: {path: chats.jsonl, eval_fraction: 0.3}\n"
        "train: {metrics: [contains, 'scoring.py:score'], max_new_tokens: 4}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDFIT_RUNS", str(tmp_path / "runs"))
    yield team / "tune.yaml"
    assert not (tmp_path / "ran").exists()


def submitted(recipe, *overrides, **options):
    return launcher.submit(recipe, overrides, gpus="1xH100", time="1:00:00", dry_run=True, **options)


def test_train_and_submit_refuse_code_that_only_a_recipe_names(recipe):
    for command in (launcher.train, submitted):
        with pytest.raises(BadInput, match=REFUSED):
            command(recipe)
    as_dict = {"defaults": [str(recipe)], "train": {"metrics": [], "best_by": "team/scoring.py:score"}}
    with pytest.raises(BadInput, match=r"train\.best_by \(in the recipe dict\).*trust_recipe_code=True"):
        launcher.train(as_dict)
    with pytest.raises(BadInput, match=REFUSED):  # Naming the function is not naming its file.
        launcher.train(recipe, ["train.best_by=score"])
    assert not (recipe.parent.parent / "runs").exists()


@pytest.mark.slow
def test_the_other_commands_never_run_it(recipe):
    assert launcher.plan(recipe, cpu_ranks=1).sampling.replies == 1
    assert launcher.prepare(recipe)["ok"]
    assert CliRunner().invoke(app, ["data", str(recipe)], catch_exceptions=False).exit_code == 0


def test_an_override_or_the_flag_allows_it(recipe):
    check_code_may_run(load_recipe(recipe), trust_recipe_code=True)
    typed = (["train.metrics=contains,team/scoring.py:score"], {"train.metrics": ["team/scoring.py:score"]})
    for overrides in (*typed, ["train.best_by=team/scoring.py:score"], ["~train.metrics"]):
        check_code_may_run(load_recipe(recipe, overrides), trust_recipe_code=False)
    swept = sweep("tune", load_recipe(recipe).source[0], ["train.metrics=[a.py:f],[b.py:f]", "train.seed=1,2"])
    assert len(swept) == 4
    for one in swept:
        check_code_may_run(one, trust_recipe_code=False)


@pytest.mark.slow
def test_a_submitted_job_is_allowed_what_its_submission_was(recipe):
    assert "--trust-recipe-code" in submitted(recipe, "train.metrics=team/scoring.py:score").script
    assert "--trust-recipe-code" not in submitted(recipe, "train.metrics=contains", trust_recipe_code=True).script
    with pytest.raises(BadInput, match=r"names .*absent\.py, and there is no such file"):
        submitted(recipe, "train.metrics=absent.py:score")


def test_a_run_folders_recipe_is_a_recipe_like_any_other(recipe):
    run = results.prepare("train.metrics=team/scoring.py:score", recipe=recipe).folder.path
    with pytest.raises(BadInput, match=r"recipe\.yaml, line \d+\) would run the Python code in .*team/scoring\.py"):
        launcher.train(run)


def test_a_recipe_from_git_names_only_files_of_its_repository(recipe):
    team = recipe.parent
    outside = team.parent / "other.py"
    (team / "escape.yaml").write_text(f"defaults: [tune]\ntrain: {{metrics: ['{outside}:score']}}")
    identity = "-c user.name=test -c user.email=test@example.invalid"
    for words in ("init -q", "add .", f"{identity} commit -qm first"):
        subprocess.run(["git", *shlex.split(words)], cwd=team, check=True)

    inside = load_recipe(f"git+file://{team}#tune.yaml")
    check_code_may_run(inside, trust_recipe_code=True)
    with pytest.raises(BadInput, match="--trust-recipe-code"):
        check_code_may_run(inside, trust_recipe_code=False)
    with pytest.raises(BadInput, match=f"is remote, so it cannot run {outside} on this machine"):
        check_code_may_run(load_recipe(f"git+file://{team}#escape.yaml"), trust_recipe_code=True)
