"""`evaluate` gives what plain transformers does in one process, on any layout."""

import json
import math
import shutil
from functools import partial

import pytest
import torch

import launcher
from launcher import BadInput
from launcher.preparation.evaluation_recipe import evaluation_recipe
from tests.support import command, pairs, reference, tiny
from tests.support.cases import in_whole_matrix, slow_cases
from tests.support.outcomes import Case
from tests.support.resuming import FIXTURES, OTHER_DATA


@torch.no_grad()
def accuracy(model, documents):
    right = sum(
        int(
            (
                model(input_ids=torch.tensor([one["input_ids"]])).logits[0, :-1].argmax(-1)
                == torch.tensor(one["labels"][1:])
            ).sum()
        )
        for one in documents
    )
    return right / reference.count_targets(documents)


@slow_cases(
    *(
        Case(
            2, layout, architecture, method, packing=method != "lora", steps=6, probe="evaluated", core="ddp" in layout
        )
        for layout, architecture, method in [
            ("strategy=ddp", "llama", "lora"),
            *in_whole_matrix(("strategy=fsdp", "llama", "full"), ("strategy=ulysses", "llama", "full")),
            ("strategy=zero3", "llama", "full"),
            ("strategy=pipeline", "gpt2", "full"),
            ("strategy=ring", "gemma2", "qlora"),
            ("strategy=fsdp strategy.expert_parallel=2", "mixtral", "full"),
        ]
    )
)
def test_the_run_and_its_base_equal_one_process(outcome):
    assert len(outcome.metrics) == 6
    scores, documents = outcome.probed[0], [*OTHER_DATA["seen"], *OTHER_DATA["unseen"]]
    assert scores == outcome.probed[1]
    assert f"strategy={scores['strategy']}" in outcome.case.overrides
    assert (scores["step"], scores["examples"], scores["targets"]) == (6, 7, reference.count_targets(documents))
    for prefix, model in (("", outcome.result().eval()), ("base_", outcome.start().eval())):
        loss = reference.mean_loss(model, documents).item()
        assert scores[f"{prefix}loss"] == pytest.approx(loss, abs=1e-5)
        assert scores[f"{prefix}perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
        assert scores[f"{prefix}token_accuracy"] == pytest.approx(accuracy(model, documents))
        for name, own in OTHER_DATA.items():
            expected = reference.mean_loss(model, own).item()
            assert scores["sources"][f"{name}.jsonl"][f"{prefix}loss"] == pytest.approx(expected, abs=1e-5)
    assert scores["loss"] < scores["base_loss"] - 0.01
    assert outcome.adapter or scores["token_accuracy"] > scores["base_token_accuracy"]


@slow_cases(
    *(
        Case(
            2, f"strategy={s} objective={o}", method=m, pairs=pairs.MIXED, eval_sizes=pairs.MIXED[:3], probe="evaluated"
        )
        for s, o, m in (("ring", "dpo", "lora"), ("pipeline", "simpo", "full"))
    )
)
def test_pairs_are_scored_by_the_runs_objective(outcome):
    assert len(outcome.metrics) == 3
    name, held_out = outcome.case.overrides.rpartition("=")[2], pairs.pairs(*pairs.MIXED[:3], seed=1)
    for prefix, model in (("", outcome.result()), ("base_", outcome.start())):
        expected = pairs.mean_metrics(model, outcome.start(), held_out, name, **pairs.DEFAULTS[name])
        for key in ("loss", "reward_margin"):
            assert outcome.probed[0][prefix + key] == pytest.approx(expected[key].item(), abs=1e-5)
    assert "perplexity" not in outcome.probed[0]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "fixture") / "run"


@pytest.mark.slow
def test_the_command_scores_a_run_of_format_1_on_fewer_examples_than_ranks(run, tmp_path):
    documents = tiny.documents(30, seed=5)
    data = tiny.write_jsonl(tmp_path / "test.jsonl", documents)
    finished = command.run("evaluate", run, f"data.path={data}", "strategy=ddp", "--cpu-ranks", 2, "--json")
    assert finished.returncode == 0, finished.stderr
    scores, trained = json.loads(finished.stdout), launcher.export(run, tmp_path / "tuned")
    for key, folder in (("loss", trained), ("base_loss", run.parent / "model")):
        assert scores[key] == pytest.approx(reference.mean_loss(reference.load(folder), documents).item(), abs=1e-5)
    assert not list(run.glob(".reading*"))


def test_without_held_out_data_it_asks_for_some(run):
    with pytest.raises(BadInput, match=r"no held-out data is known for this model\. Add data\.path="):
        launcher.evaluate(run)


def test_another_model_than_the_runs_is_refused(run, chat_model):
    with pytest.raises(BadInput, match="is not what this run was trained with"):
        launcher.evaluate(run, [f"model.name={chat_model}"], data=tiny.documents(5), cpu_ranks=1)


@slow_cases(Case(2, "strategy=ddp data.eval_fraction=0.3 data.hold_out=by_seed"))
def test_only_the_runs_own_split_passes_for_held_out(outcome):
    for change in ("train.seed=1", "data.eval_fraction=0.5", "data.max_length=8"):
        with pytest.raises(BadInput, match="could hold out other examples"):
            launcher.evaluate(outcome.run, [change], cpu_ranks=1)
    scores = launcher.evaluate(outcome.run, cpu_ranks=1)
    assert (scores["examples"], scores["loss"]) == (3, pytest.approx(outcome.metrics[-1]["eval_loss"], abs=1e-5))


def test_a_deepspeed_file_for_training_is_left_out(tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: {name: a}\nstrategy: {name: zero3, config: ds.json}")
    strategy = evaluation_recipe(
        partial(launcher.load_recipe, tmp_path / "recipe.yaml"), ["data.path=org/data"], must_exist=True
    ).strategy
    assert (strategy.name, strategy.config) == ("zero3", None)
