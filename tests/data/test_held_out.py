"""No held-out example is trained on, and an example's side depends only on its prompt."""

import pytest

from launcher import BadInput
from launcher.data.holding_out import split_documents
from tests.support import tiny
from tests.support.corpora import corpus_of, recipe_with, texts
from tests.support.in_process import prepare
from tests.support.tokenizer import chat

ROWS = [{"prompt": f"Question {n}?", "completion": f"Answer {n}."} for n in range(400)]


def held_out_of(folder, rows, *overrides):
    corpus = corpus_of(tiny.write_jsonl(folder / "a.jsonl", rows))
    split = split_documents(corpus, None, recipe_with("data.eval_fraction=0.2", *overrides))
    assert sorted([*split.training, *split.held_out]) == list(range(len(rows)))
    return [rows[number] for number in split.held_out]


def test_the_split_stays_put_under_another_seed_another_order_and_more_rows(tmp_path):
    first = held_out_of(tmp_path, ROWS[:300])
    assert 40 < len(first) < 80
    later = held_out_of(tmp_path, ROWS[::-1], "train.seed=7")
    assert [row for row in ROWS[:300] if row in later] == first


@pytest.mark.parametrize(
    "variant",
    [
        lambda n: ROWS[n],
        lambda n: {"question": f" question {n}? ", "answer": "Another."},
        lambda n: chat(f"Question {n}?", "Yes."),
    ],
)
def test_rows_with_one_prompt_fall_on_one_side(tmp_path, variant):
    held_out = held_out_of(tmp_path, ROWS[:60] + [variant(n) for n in range(60)])
    assert [n for n in range(60) if ROWS[n] in held_out] == [n for n in range(60) if variant(n) in held_out]
    assert len(held_out) == 2 * sum(row in held_out for row in ROWS[:60])


def test_conversations_that_all_open_with_a_greeting_are_still_divided(tmp_path):
    assert 5 < len(held_out_of(tmp_path, [chat("Hi!", "Hello.", f"What is {n}?", "A number.") for n in range(60)])) < 25


def test_very_little_data_has_both_sides_unless_it_has_one_prompt(tmp_path):
    assert all(len(held_out_of(tmp_path, ROWS[n : n + 2])) == 1 for n in range(8))
    with pytest.raises(BadInput, match="only one"):
        held_out_of(tmp_path, [ROWS[0]] * 3)


def test_pairs_of_token_ids_with_one_prompt_are_held_out_together(tmp_path, chat_model):
    def pair(prompt, rejected):
        sides = {"chosen": [5, 6], "rejected": [7, rejected]}
        ids = {f"{side}_input_ids": [3, 4, prompt, *reply] for side, reply in sides.items()}
        return ids | {f"{side}_labels": [-100] * 3 + reply for side, reply in sides.items()}

    file = tiny.write_jsonl(tmp_path / "a.jsonl", [pair(prompt, n) for prompt in range(10, 40) for n in range(8, 12)])
    job = prepare(chat_model, file, "objective=dpo", "data.eval_fraction=0.2")
    split = split_documents(job.corpus, None, job.recipe)
    trained, held_out = ({int(job.corpus.document(n)[2, 0]) for n in side} for side in (split.training, split.held_out))
    assert held_out and not trained & held_out


def test_rows_of_the_evaluation_file_are_left_out_of_training_and_counted(tmp_path, chat_model, messages):
    (tmp_path / "data").mkdir()
    tiny.write_jsonl(tmp_path / "data/questions.jsonl", [*ROWS[3:8], chat("Question 0?", "Answer 0. ")])
    held_out = tiny.write_jsonl(tmp_path / "data/checked.jsonl", ROWS[:4])
    job = prepare(chat_model, tmp_path / "data", f"data.eval_path={held_out}")
    trained = [
        texts(job.corpus)[number] for number in split_documents(job.corpus, job.eval_corpus, job.recipe).training
    ]
    assert [text.partition("Question ")[2][0] for text in trained] == ["4", "5", "6", "7"]
    assert "6 examples left out of training" in messages.text


def test_evaluating_on_all_the_training_rows_is_said_and_cannot_stop_a_run(tmp_path, chat_model, messages):
    file, other = (tiny.write_jsonl(tmp_path / name, rows) for name, rows in [("a", ROWS[:4]), ("b", ROWS[3::-1])])
    job = prepare(chat_model, file, f"data.eval_path={other}")
    assert len(split_documents(job.corpus, job.eval_corpus, job.recipe).training) == 4
    assert "is that of training rows" in messages.text
    for key in ("train.patience=2", "output.keep_best=true"):
        with pytest.raises(BadInput, match=f"{key.partition('=')[0]} goes by the evaluation loss"):
            prepare(chat_model, file, f"data.eval_path={file}", key)


def test_a_prompt_that_most_rows_share_does_not_take_them_all_out_of_training(tmp_path):
    common = held_out_of(tmp_path, ROWS[:20])[0]
    with pytest.raises(BadInput, match=r"would hold out 10\d of 120"):
        held_out_of(tmp_path, ROWS[:20] + [common | {"completion": str(n)} for n in range(100)])
