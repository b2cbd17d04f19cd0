"""Who may name `objective.server`, and the jobs that a server cannot sample for. No test here opens a connection."""

import shlex
import subprocess

import pytest

import launcher
from launcher import BadInput, Refusal, load_recipe
from launcher.preparation.sampling_server import check_server_may_be_asked
from launcher.recipe.saved import decisive_settings
from launcher.results.generation.endpoint import KEY_VARIABLE
from tests.support import tiny
from tests.support.outcomes import Case, Inputs

ELSEWHERE = "http://gpu7.invalid:8000"
HERE = "http://127.0.0.1:8000"


@pytest.fixture
def recipe_naming(tmp_path, chat_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDFIT_RUNS", str(tmp_path / "runs"))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    tiny.write_jsonl(tmp_path / "sums.jsonl", [{"prompt": f"{n}+1", "answer": str(n + 1)} for n in range(4)])

    def write(server):
        (tmp_path / "tune.yaml").write_text(
            f"model: {{name: {chat_model}}}\ndata: {{path: sums.jsonl}}\nmethod: {{name: lora}}\n"
            f"objective: {{name: grpo, reward: number, max_new_tokens: 4, server: '{server}'}}\n"
        )
        return tmp_path / "tune.yaml"

    return write


def submitted(recipe, *overrides, **options):
    return launcher.submit(recipe, overrides, gpus="1xH100", time="1:00:00", dry_run=True, **options)


def test_a_file_alone_cannot_send_prompts_to_another_machine(recipe_naming, tmp_path):
    recipe = recipe_naming(ELSEWHERE)
    with pytest.raises(BadInput, match=r"tune\.yaml, line 4\) would send your prompts to") as refused:
        submitted(recipe, trust_recipe_code=True)
    assert not (tmp_path / "runs").exists()
    advice = str(refused.value).partition("name it yourself: ")[2].partition(". Otherwise")[0]
    for overrides in (shlex.split(advice), {"objective.server": ELSEWHERE}, ["objective.server=null"]):
        check_server_may_be_asked(load_recipe(recipe, overrides))


def test_a_local_file_may_name_this_machine_unless_a_key_would_be_sent(recipe_naming, monkeypatch):
    recipe = load_recipe(recipe_naming(HERE))
    check_server_may_be_asked(recipe)
    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    with pytest.raises(BadInput, match="your prompts and your API key"):
        check_server_may_be_asked(recipe)


def test_a_remote_recipe_may_not_even_name_this_machine(recipe_naming, tmp_path):
    recipe_naming(HERE)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm first"):
        subprocess.run(["git", *words.split()], check=True)
    with pytest.raises(BadInput, match="name it yourself"):
        check_server_may_be_asked(load_recipe(f"git+file://{tmp_path}#tune.yaml"))


def test_the_address_is_no_part_of_a_runs_identity(recipe_naming):
    recipe = recipe_naming(HERE)
    settings = [decisive_settings(load_recipe(recipe, [f"objective.server={url}"])) for url in (ELSEWHERE, "null")]
    assert settings[0] == settings[1]


@pytest.mark.slow
def test_a_submitted_job_is_allowed_the_server_that_its_submission_was(recipe_naming):
    recipe = recipe_naming(ELSEWHERE)
    script = submitted(recipe, f"objective.server={ELSEWHERE}").script
    (override,) = [word for word in shlex.split(script.rpartition("exec srun")[2]) if word.startswith("objective.")]
    check_server_may_be_asked(load_recipe(recipe, [override]))
    assert load_recipe(recipe, [override]).objective.server == f"{ELSEWHERE}/v1"


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("method=full", "Use method=lora"),
        ("method=qlora", "base in 4 bits.*Use method=lora"),
        ("method.dora=true", "Use method.dora=false"),
        ("method.embeddings=true", "Use method.embeddings=false"),
        ("objective.temperature=2.5", "temperatures from 0.01 to 2"),
    ],
)
def test_what_a_server_cannot_take_is_refused_with_the_fix(recipe_naming, override, fix):
    with pytest.raises(Refusal, match=f"objective.server cannot sample for this job.*{fix}"):
        launcher.plan(recipe_naming(HERE), [override], cpu_ranks=1)


@pytest.mark.parametrize("address", ["ftp://127.0.0.1", "http://me:sesame@127.0.0.1:8000"])
def test_a_wrong_address_is_refused_and_not_repeated(recipe_naming, address):
    with pytest.raises(BadInput, match=r"^objective\.server (should be|takes no)") as refused:
        launcher.plan(recipe_naming(address), cpu_ranks=1)
    assert "sesame" not in str(refused.value)


@pytest.mark.whole_matrix
def test_prompts_with_images_are_refused(tmp_path):
    case = Case(1, f"method.vision=frozen objective.server={HERE}", "gemma3", "lora", images=True, prompts=(9, 3, 5))
    _, overrides = Inputs(tmp_path).prepare(case, tmp_path / "case")
    with pytest.raises(Refusal, match="carry no images"):
        launcher.plan(None, overrides, cpu_ranks=1)
