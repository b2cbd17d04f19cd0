"""Rated replies as people save them, and the mismatch that each is given."""

import logging
import re
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import launcher
from launcher import BadInput
from launcher.cli.main import app
from launcher.data.batches import SequenceSet, filled_micro_batches, make_sequences
from launcher.data.labels import is_desirable
from launcher.data.mismatches import choose_donors
from launcher.data.ratings import RATING
from launcher.recipe.objectives import RATED
from launcher.results.judging.questions import read_questions
from tests.support import feedback, tiny
from tests.support.corpora import targets
from tests.support.in_process import prepare
from tests.support.tokenizer import chat


def labelled(*labels, column="label"):
    return [{"prompt": f"q {n}", "completion": f"a {n}", column: label} for n, label in enumerate(labels)]


@pytest.fixture
def job(chat_model, tmp_path):
    def make(records, *overrides, objective="kto"):
        file = records if not isinstance(records, list) else tiny.write_jsonl(tmp_path / "rated.jsonl", records)
        return prepare(chat_model, file, f"objective={objective}", *overrides, restart=True)

    return make


def labels_of(job):
    return job.corpus.ratings["desirable"].tolist()


def advice_in(error, key):
    return [word for word in shlex.split(re.sub(r"\.( |$)", " ", str(error.value))) if word.startswith(key)]


def test_labels_are_read_as_people_write_them():
    good = [True, 1, 1.0, "1", "+1", "TRUE", " Yes ", "y", "👍", "👍🏽", "Thumbs Up", "thumbs-up", ":+1:", "Good", "✔️"]
    bad = [False, 0, -1, -1.0, "-1", "False", "NO", "n", "👎", "👎🏿", "thumbs_down", ":thumbsdown:", "bad", "❌"]
    assert [is_desirable(label, "label") for label in good + bad] == [True] * len(good) + [False] * len(bad)
    assert [is_desirable(label, "Is Bad") for label in (True, "no", "good")] == [False, True, True]


@pytest.mark.parametrize(
    ("records", "overrides"),
    [
        (labelled(True, False), []),
        (labelled("up", "down", column="Verdict of QA"), ["data.columns.label=Verdict of QA"]),
        ([row | {"rating": 1} for row in labelled(1, -1)], []),
        ([{"instruction": f"q {n}", "output": f"a {n}", "kto_tag": not n} for n in range(2)], []),
        ([chat("Hi", "Hello", f"q {n}", f"a {n}") | {"label": not n} for n in range(2)], []),
    ],
)
def test_each_form_gives_the_last_reply_and_its_label(job, records, overrides):
    made = job(records, *overrides)
    assert labels_of(made) == [True, False]
    assert [targets(made.corpus, row) for row in range(2)] == [["a 0</s>"], ["a 1</s>"]]


def test_a_pair_is_two_rows_beside_single_rows(job):
    made = job([{"prompt": "Hi", "chosen": "yes", "rejected": "no"}, *labelled(False)])
    assert labels_of(made) == [True, False, False]
    assert [targets(made.corpus, row) for row in range(3)] == [["yes</s>"], ["no</s>"], ["a 0</s>"]]


def test_another_label_makes_other_data(job):
    first, second = job(labelled(True, False)), job(labelled(False, True))
    assert labels_of(second) == [False, True]
    assert first.corpus.fingerprint != second.corpus.fingerprint


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (labelled(1, 5, column="rating"), r"line 2: rating is 5, which looks like a score"),
        (labelled(True, 0.7), r"line 2: label is 0.7, which looks like a score"),
        ([{"prompt": "q", "completion": "a"}], r"line 1 has no label.*data.columns.label=<column>"),
        ([row | {"desirable": 1} for row in labelled(0)], "data.columns.label=label or data.columns.label=desirable"),
        ([{"text": "Some words.", "label": 1}], "raw text, and objective=kto needs a prompt and a reply"),
        ([{"input_ids": [3, 4], "desirable": True}], "it has no labels"),
        ([row | {"prompt": "q"} for row in labelled(1, 0)], r"every row to train on has the prompt of .*jsonl:1"),
    ],
)
def test_unclear_rows_are_named(job, records, message):
    with pytest.raises(BadInput, match=message):
        job(records)


@pytest.mark.parametrize("unclear", ["", None, "neutral", 0])
def test_the_advice_for_an_unclear_label_leaves_its_rows_out(job, unclear):
    records = labelled(1, unclear, -1)
    with pytest.raises(BadInput, match=r"line 2") as error:
        job(records)
    assert labels_of(job(records, *advice_in(error, "data.drop_rows"))) == [True, False]


def test_other_objectives_point_to_kto(job):
    records = labelled("good", "bad", column="review")
    with pytest.raises(BadInput, match="use objective=kto") as error:
        job(records, objective="sft")
    assert labels_of(job(records, *advice_in(error, "data.columns"))) == [True, False]
    with pytest.raises(BadInput, match="add objective=kto"):
        job(labelled(1, 0), objective="dpo")


@pytest.mark.parametrize(
    ("labels", "overrides", "warning"),
    [
        ([1, 0, 0, 0], [], "add objective.desirable_weight=3."),
        ([1, 1, 1, 1, 0], [], "add objective.undesirable_weight=3."),
        ([1, 1], [], "every reply is desirable"),
        ([1, 0, 0, 0], ["objective.desirable_weight=3"], None),
    ],
)
def test_unbalanced_labels_get_the_papers_weights(job, caplog, labels, overrides, warning):
    job(labelled(*labels), *overrides)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [warning in text for text in warnings if "KTO" in text] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("prompts", "replies", "donors"),
    [
        ("abcd", "wxyz", [3, 0, 1, 2]),
        ("aabbcc", "uvwxyz", [4, 5, 0, 1, 2, 3]),
        ("aaab", "wxyz", [3, 3, 3, 2]),
        ("abca", "wxyz", [2, 0, 1, 2]),
        ("abcd", "wxxz", [3, 0, 0, 2]),
        ("aabb", "ynyn", [2, 3, 0, 1]),
    ],
)
def test_a_donor_has_another_prompt_and_if_possible_another_reply(prompts, replies, donors):
    ratings = np.zeros(len(prompts), RATING)
    ratings["prompt"] = [ord(letter) << 8 for letter in prompts]
    ratings["reply"] = list(map(ord, replies))
    assert choose_donors(ratings).tolist() == donors


def test_held_out_replies_stay_out_of_training(job):
    made = job(labelled(*[1, 0] * 10), "data.eval_fraction=0.3")
    for sequences in make_sequences(made.corpus, None, made.recipe):
        rows = [row for sequence in sequences.sequences for row in sequence]
        donors = sequences.mismatched.corpus.donors[rows]
        assert sorted(donors) == sorted(rows) and (donors != rows).all()


def test_the_plan_has_room_for_the_longest_mismatch_and_time_for_the_baseline(job):
    rows = feedback.rows((3, 40, True), (30, 2, False))
    made = job(rows, "data.packing=false")
    assert (max(made.corpus.lengths), made.plan.longest_row) == (43, 70)
    supervised = job(rows, "data.packing=false", "data.ignore_columns=desirable", objective="sft")
    assert 1.2 < made.plan.step_seconds / supervised.plan.step_seconds < 1.7
    assert 0.4 < made.plan.reference_seconds / made.plan.step_seconds < 0.8


def test_scored_sequences_fill_micro_batches_without_passing_their_room(job):
    made = job(feedback.rows(*((2, length - 2, True) for length in (30, 6, 6, 6, 6, 6))))
    filled = filled_micro_batches(SequenceSet(made.corpus, [], 1), [(n,) for n in range(6)], 12, least=1, ranks=2)
    assert sorted(document for one in filled for document in one) == list(range(6))
    assert all(len(one) == 1 or made.corpus.lengths[one].sum() <= 12 for one in filled)


def test_an_undesirable_reply_is_no_answer_for_task_metrics(job):
    data = job(labelled(True, False)).recipe.data
    good, bad = read_questions(data.sources(data.path), kind=RATED)
    assert (good.expected["content"], bad.expected) == ("a 0", None)


def test_the_data_command_shows_the_samples_labels_and_its_token_ids_train_alike(job, chat_model, tmp_path):
    sample = launcher.load_recipe("quickstart-kto").data.path
    words = ["data", f"model.name={chat_model}", f"data.path={sample}", "objective=kto"]
    shown = CliRunner().invoke(app, words).output
    assert "feedback.csv:2, desirable" in shown and "feedback.csv:3, undesirable" in shown
    as_ids = tmp_path / "ids.jsonl"
    as_ids.write_text(CliRunner().invoke(app, [*words, "--json"]).stdout)
    assert job(as_ids).corpus.digest == job(sample).corpus.digest
