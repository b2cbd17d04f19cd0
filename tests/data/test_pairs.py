"""Pairs in each form that they are published in, and data of the wrong kind for the objective."""

import json

import pandas
import pytest
from typer.testing import CliRunner

import launcher
from launcher import BadInput, Refusal
from launcher.cli.main import app
from tests.support import pairs, tiny
from tests.support.corpora import targets, texts
from tests.support.in_process import prepare
from tests.support.tokenizer import chat

PLAIN = {"prompt": "Hi", "chosen": "yes", "rejected": "no"}
QUESTION, YES, NO = chat("Hi", "yes")["messages"][0], chat("", "yes")["messages"][1], chat("", "no")["messages"][1]
RENDERED = [f"<s>[user]\nHi</s>\n[assistant]\n{reply}</s>\n" for reply in ("yes", "no")]


@pytest.fixture
def job(chat_model, tmp_path):
    def make(records, *overrides, objective="dpo"):
        file = records if not isinstance(records, list) else tiny.write_jsonl(tmp_path / "pairs.jsonl", records)
        return prepare(chat_model, file, f"objective={objective}", *overrides, restart=True)

    return make


@pytest.mark.parametrize(
    "record",
    [
        PLAIN,
        {"question": "Hi", "system": "", "chosen": "yes", "rejected": "no"},
        {"input": "Hi", "chosen_response": "yes", "rejected_response": "no"},
        {"instruction": "Hi", "input": "", "chosen": "yes", "rejected": "no"},
        {"prompt": [QUESTION], "chosen": [YES], "rejected": [NO]},
        {"prompt": "Hi", "chosen": [YES], "rejected": [NO]},
        {"chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
        {"prompt": "Hi", "chosen": [QUESTION, YES], "rejected": [QUESTION, NO], "messages": [QUESTION, YES]},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: yes", "rejected": "\n\nHuman: Hi\n\nAssistant: no"},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"input": {"messages": [QUESTION], "tools": []}, "preferred_output": [YES], "non_preferred_output": [NO]},
    ],
)
def test_every_form_gives_the_same_pair_from_json_a_table_and_parquet(job, tmp_path, record):
    table = pandas.DataFrame([record])
    table.to_csv(tmp_path / "pairs.csv", index=False)
    table.to_parquet(tmp_path / "pairs.parquet")
    for source in ([record], tmp_path / "pairs.csv", tmp_path / "pairs.parquet"):
        corpus = job(source).corpus
        assert (texts(corpus), targets(corpus, 0), targets(corpus, 1)) == (RENDERED, ["yes</s>"], ["no</s>"])
        assert corpus.shared_prefix_lengths.tolist() == [0, len(".[user]\nHi.\n[assistant]\n") - 1]


def test_replies_in_the_shared_part_of_two_conversations_are_no_targets(job):
    sides = {side: chat("a", "same", "b", reply)["messages"] for side, reply in (("chosen", "yes"), ("rejected", "no"))}
    corpus = job([sides]).corpus
    assert [targets(corpus, 0), targets(corpus, 1)] == [["yes</s>"], ["no</s>"]]


def test_the_length_bounds_each_reply_and_pairs_that_cannot_differ_are_dropped(job, messages):
    alike = PLAIN | {"chosen": "x" * 20 + "a", "rejected": "x" * 20 + "b"}
    records = [
        PLAIN | {"rejected": "yes"},
        alike,
        PLAIN | {"chosen": "y" * 30},
        PLAIN | {"prompt": "z" * 40},
        PLAIN | {"rejected": ""},
    ]
    made = job(records, "data.max_length=32")
    assert (made.corpus.lengths.tolist(), made.plan.longest_row) == ([32, 28], 32 + 28 - 23)
    for fate in (
        "1 example dropped for having the same reply",
        "1 example dropped for having replies that differ only",
        "1 example dropped for having no reply or other target within",
        "1 example dropped for having no reply or other target;",
        "1 example cut",
    ):
        assert fate in messages.text
    with pytest.raises(BadInput, match="in 1, the two replies are the same"):
        job(records[:1])


@pytest.mark.parametrize(
    ("record", "objective", "overrides", "advice"),
    [
        (PLAIN, "sft", [], ["objective=dpo", "data.columns.completion=chosen"]),
        (
            {"chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
            "sft",
            [],
            ["objective=dpo", "data.columns.messages=chosen"],
        ),
        (pairs.pairs((3, 2, 2))[0], "sft", [], ["objective=dpo"]),
        (chat("Hi", "yes"), "simpo", [], ["objective=sft"]),
        (PLAIN, "orpo", ["data.format=messages"], ["data.format=preference"]),
    ],
)
def test_data_of_the_wrong_kind_gets_overrides_that_work(job, record, objective, overrides, advice):
    with pytest.raises(BadInput) as raised:
        job([record], *overrides, objective=objective)
    for override in advice:
        assert override in str(raised.value)
        assert len(job([record], *overrides, override, objective=objective).corpus.lengths)


def test_a_supervised_run_still_reads_messages_beside_a_pair(job):
    record = {"prompt": "Hi", "chosen": [QUESTION, YES], "rejected": [QUESTION, NO], "messages": [QUESTION, YES]}
    assert texts(job([record], objective="sft").corpus) == RENDERED[:1]


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ({"chosen": "yes", "rejected": "no"}, "data.columns.prompt"),
        ({"prompt": "Hi", "good": "yes", "rejected": "no"}, "data.columns.chosen=<column>"),
        ({"chosen": [QUESTION, YES], "rejected": chat("Other", "no")["messages"]}, "begin with the same prompt"),
        (pairs.pairs((3, 2, 2))[0] | {"rejected_labels": [4]}, "rejected_labels has 1 values"),
        ({"chosen_input_ids": [3, 4], "rejected_input_ids": [3, 5]}, "no value for chosen_labels or rejected_labels"),
    ],
)
def test_a_broken_pair_is_named(job, record, complaint):
    with pytest.raises(BadInput, match="line 1") as raised:
        job([record])
    assert complaint in str(raised.value)


def test_the_command_shows_both_replies_and_its_json_is_read_back(job, chat_model, tmp_path):
    corpus = job([PLAIN]).corpus
    words = ["data", f"model.name={chat_model}", f"data.path={tmp_path / 'pairs.jsonl'}", "objective=dpo"]
    shown, printed = (CliRunner().invoke(app, [*words, *more]).stdout for more in ([], ["--json"]))
    assert all(part in shown for part in (":1, chosen: ", "⟦yes</s>⟧", ":1, rejected: ", "⟦no</s>⟧"))
    assert job([json.loads(printed)]).corpus.digest == corpus.digest


def test_the_objective_is_part_of_a_runs_identity_and_suits_its_rate(job):
    made = [job([PLAIN], objective=name) for name in ("dpo", "simpo", "orpo")] + [job([PLAIN], "objective.beta=0.2")]
    assert len({one.folder.path for one in made}) == 4
    assert [one.recipe.learning_rate for one in made] == [1e-5, 1e-5, 5e-5, 1e-5]


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("objective=dpo method.dropout=0.1", "set method.dropout=0"),
        ("objective=simpo objective.reference=org/model", "It needs objective=dpo"),
        ("objective=dpo objective.loss=ipo objective.label_smoothing=0.1", "is for objective.loss=sigmoid"),
        ("objective=orpo data.train_on=all", "data.train_on=replies"),
    ],
)
def test_settings_that_contradict_the_objective_are_errors(overrides, complaint):
    with pytest.raises(BadInput, match=complaint):
        launcher.load_recipe(None, ["model.name=any", *overrides.split()])


def test_a_models_own_dropout_is_off_and_a_reference_of_other_shapes_is_refused(job, tmp_path):
    other = tiny.save_model(tmp_path / "other", "llama", attention_dropout=0.3, intermediate_size=64)
    with pytest.raises(Refusal, match=r"needs the shapes of model\.name, and differs in model\.layers\.0\.mlp"):
        job([PLAIN], f"objective.reference={other}")
    made = job(pairs.pairs((3, 2, 2)), f"model.name={other}")
    assert made.spec.config().attention_dropout == 0


@pytest.mark.slow
def test_llama_8b_plans_pairs_of_a_million_tokens_on_eight_h100s():
    plan = launcher.plan("long-context-64k", ["objective=dpo", "data.max_length=1024k", "train.steps=5"], gpus="8xH100")
    assert (plan.longest_row, plan.max_context >= 2**20, plan.reference_seconds > 0) == (2**21, True, True)
