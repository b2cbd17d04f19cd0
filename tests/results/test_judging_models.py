"""`evaluate` on any model, with task metrics and side by side, against plain transformers."""

import json
import shutil

import pytest

import launcher
from launcher import BadInput
from launcher.preparation.evaluation_recipe import candidates_for
from launcher.reporting.scores import describe_scores
from tests.support import command, reference, tiny
from tests.support.fork_server import warm_starts
from tests.support.reference import greedy

pytestmark = pytest.mark.slow
ROWS = [{"Ask": f"{letter}?", "Say": "yes" if letter < "m" else "no"} for letter in "abcdefghijklmnop"]
COLUMNS = {"prompt": "Ask", "completion": "Say"}
SCORER = """
def length(prompts, completions, Ask, **others):
    return [float(len(reply) + len(asked)) for reply, asked in zip(completions, Ask)]
"""


@pytest.fixture(scope="module")
def tuned(inputs, tmp_path_factory):
    """A folder with a LoRA `run` that has learnt most of `rows.jsonl`, its `adapter`, and its `merged` export."""
    folder = tmp_path_factory.mktemp("judged")
    shutil.copytree(inputs / "base", folder / "base")
    rows = tiny.write_jsonl(folder / "rows.jsonl", ROWS)
    (folder / "scorer.py").write_text(SCORER)
    recipe = {"model.name": folder / "base", "method": "lora", "output.dir": folder / "run", "optimizer.lr": 0.02}
    recipe |= {"data": {"path": rows, "eval_path": rows, "columns": COLUMNS, "max_length": 256}}
    recipe |= {"train": {"steps": 40, "eval_every": 40, "batch_size": 2, "max_new_tokens": 12}}
    with warm_starts():
        run = launcher.train(recipe, cpu_ranks=1)
        launcher.export(run, folder / "adapter")
        launcher.export(run, folder / "merged", merge=True)
        yield folder


@pytest.fixture(autouse=True)
def _in_its_folder(tuned, monkeypatch):
    monkeypatch.chdir(tuned)


def plain_metrics(model, folder):
    replies = [greedy(model, folder, row["Ask"])[1] for row in ROWS]
    return {
        "exact_match": sum(reply == row["Say"] for reply, row in zip(replies, ROWS, strict=True)) / len(ROWS),
        "length": sum(len(reply) + 2 for reply in replies) / len(ROWS),
    }


def test_a_run_its_adapter_and_its_merged_export_agree_with_plain_transformers(tuned):
    expected = plain_metrics(reference.load(tuned / "merged"), tuned / "merged")
    of_base = plain_metrics(reference.load(tuned / "base"), tuned / "base")
    assert expected["exact_match"] > 0.6 > of_base["exact_match"]

    words = ["--metric", "exact_match", "--metric", "scorer.py:length", "--cpu-ranks", 2, "--json"]
    finished = command.run("evaluate", "run", *words)
    assert finished.returncode == 0, finished.stderr
    scores = json.loads(finished.stdout)
    assert (scores["metrics"], scores["base_metrics"]) == (expected, of_base)
    low, high = scores["intervals"]["exact_match"]
    assert low < expected["exact_match"] <= high
    assert "By exact_match, the run beats its base on 16 examples" in describe_scores(scores)
    assert scores["differences"]["loss"]["mean"] == pytest.approx(
        (scores["base_loss"] - scores["loss"]) * scores["targets"] / scores["examples"], rel=1e-5
    )

    # The others know neither the run's data nor its columns.
    metrics = ["exact_match", "scorer.py:length"]
    together = launcher.evaluate(["adapter", "run", "merged", "base"], metrics=metrics, cpu_ranks=1)
    assert [model["metrics"] for model in together["models"]] == [expected] * 3 + [of_base]
    assert [model["loss"] for model in together["models"]] == pytest.approx(
        [scores["loss"]] * 3 + [scores["base_loss"]], abs=1e-5
    )
    said = describe_scores(together)
    assert "merged cannot be told from adapter" in said and "base is worse than adapter" in said


def test_rows_without_replies_get_only_task_metrics_and_a_published_model_has_no_base(tuned):
    def mean_length(completions, **_):
        return [len(reply) for reply in completions]

    prompts = [{"prompt": row["Ask"]} for row in ROWS]
    scores = launcher.evaluate("base", data=prompts, metrics=[mean_length], max_new_tokens=12, cpu_ranks=1)
    expected = plain_metrics(reference.load(tuned / "base"), tuned / "base")["length"] - 2
    assert (scores["metrics"], scores["base_metrics"]) == ({"mean_length": expected}, {})
    assert "loss" not in scores and "Base" not in describe_scores(scores)
    with pytest.raises(BadInput, match="exact_match needs an expected answer"):
        launcher.evaluate("base", data=prompts, metrics=["exact_match"], cpu_ranks=1)


def test_a_lower_loss_on_a_few_examples_is_not_called_a_win(tuned):
    scores = launcher.evaluate("run", data=ROWS[:3], cpu_ranks=1)
    assert scores["loss"] < scores["base_loss"]
    assert "beats" not in describe_scores(scores)


def test_a_model_is_not_compared_on_rows_that_it_was_trained_on(tuned, tmp_path, messages):
    def run_with(name, **data):
        recipe = {"model.name": tuned / "base", "output.dir": tmp_path / name, "train.steps": 1, "train.batch_size": 1}
        return launcher.train(recipe, {"data": {"path": "rows.jsonl", "columns": COLUMNS, **data}}, cpu_ranks=1)

    few, many = run_with("few", eval_fraction=0.1, system_prompt="Hi."), run_with("many", eval_fraction=0.3)
    with pytest.raises(BadInput, match=r"many/.* held out, which would flatter it"):
        launcher.evaluate([many, few], cpu_ranks=1)
    base, first, second, _ = candidates_for(
        list(map(str, [tuned / "base", few / "model", many / "model", tuned / "merged"])), [], True
    )
    assert (base.recipe.data.system_prompt, second.recipe.data.system_prompt) == ("Hi.", None)
    assert first.chose_the_data and "not known whether" in messages.text
    assert "loss" in launcher.evaluate([few, many], cpu_ranks=1)["models"][1]["differences"]


def test_code_that_the_runs_recipe_names_runs_only_with_consent(tuned, tmp_path):
    run = shutil.copytree(tuned / "run", tmp_path / "run")
    (tmp_path / "spy.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{SCORER}")
    shutil.rmtree(run / "checkpoints")
    recipe = (run / "recipe.yaml").read_text()
    (run / "recipe.yaml").write_text(recipe.replace("metrics: []", f"metrics: ['{tmp_path}/spy.py:length']"))
    with pytest.raises(BadInput, match="--trust-recipe-code"):
        launcher.evaluate(run, cpu_ranks=1)
    assert not (tmp_path / "ran").exists()
    assert list(launcher.evaluate(run, base=False, trust_recipe_code=True, cpu_ranks=1)["metrics"]) == ["length"]


def test_under_torchrun_every_rank_generates(tuned):
    torchrun = [*command.TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "launcher"]
    finished = command.run("evaluate", "run", "--metric", "exact_match", "--cpu-ranks", 2, "--json", program=torchrun)
    assert finished.returncode == 0, finished.stderr
    assert "2 copies" in finished.stderr
    expected = plain_metrics(reference.load(tuned / "merged"), tuned / "merged")
    assert json.loads(finished.stdout)["metrics"] == {"exact_match": expected["exact_match"]}
