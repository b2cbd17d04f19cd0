"""Rows of data as questions."""

import pytest

from launcher.errors import BadInput
from launcher.recipe.objectives import PAIR
from launcher.results.generation.prompts import as_plain
from launcher.results.judging.metrics import check_questions, load_metrics
from launcher.results.judging.questions import read_questions
from tests.support.corpora import corpus_of, settings, texts
from tests.support.image_data import noise
from tests.support.tokenizer import chat


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, "Q", "A"),
        ({"question": "Q", "answer": 7}, "Q", "7"),
        ({"instruction": "Q", "input": "C", "output": "A"}, "Q\n\nC", "A"),
        (chat("Q", "A"), "Q", "A"),
        (chat("Q", "A", "Q2", "A2"), chat("Q", "A", "Q2")["messages"], "A2"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Q", "A"),
        ({"prompt": "Q"}, "Q", None),
        ({"prompt": "Q", "completion": " "}, "Q", None),
        (chat("Q"), "Q", None),
        (chat("Q") | {"answer": "A"}, "Q", "A"),
        ({"prompt": chat("Q")["messages"], "solution": "A"}, "Q", "A"),
        ({"prompt": "Q", "solution": "Long", "answer": "A"}, "Q", "A"),
        ({"prompt": "Q", "Label": False}, "Q", "false"),
        ({"question": "Q", "context": "C", "answer": ["A", "B"]}, "Q\n\nC", '["A", "B"]'),
        ({"prompt": "Q", "answer": {"é": 1}}, "Q", '{"é": 1}'),
        (chat("Q", "A") | {"reply": "B", "is_cut": False}, "Q", "A"),
    ],
)
def test_each_shape_gives_its_prompt_and_its_answer(ask, row, prompt, expected):
    (question,) = ask([row])
    assert as_plain(question.prompt) == prompt
    assert (question.expected and question.expected["content"]) == expected
    assert question.columns == row
    assert question.place.endswith("rows.jsonl, line 1")


def test_numbers_are_those_of_the_corpus(ask, tmp_path):
    rows = [{"prompt": f"Q{number}", "completion": "A", "keep": number % 3} for number in range(9)]
    questions = ask(rows, "data.drop_rows.keep=0", numbers=[4, 1])
    corpus = corpus_of(tmp_path / "rows.jsonl", "data.drop_rows.keep=0", "data.packing=false")
    documents = dict(zip(corpus.example_numbers.tolist(), texts(corpus), strict=True))
    assert [question.prompt for question in questions] == ["Q2", "Q7"]
    assert "Q2" in documents[1] and "Q7" in documents[4]
    assert len(ask(rows, limit=4)) == 4


def test_columns_that_training_leaves_out_are_kept(ask):
    row = {"Subject": "S", "Body": "B", "rating": 1, "Truth": "T"}
    overrides = ["data.columns.prompt={Subject}: {Body}", "data.columns.completion=Truth", "data.ignore_columns=rating"]
    (question,) = ask([row], *overrides)
    assert (question.prompt, question.expected["content"], question.columns) == ("S: B", "T", row)


def test_an_objective_on_pairs_expects_the_chosen_reply(ask):
    row = chat("Q", "B") | {"chosen": chat("Q", "A")["messages"], "rejected": chat("Q", "B")["messages"]}
    assert ask([row], kind=PAIR)[0].expected["content"] == "A"


def test_a_caption_is_the_answer_to_its_image(ask, tmp_path):
    noise((8, 8)).save(tmp_path / "a.png")
    caption, asked = ask([{"image": "a.png", "text": "A cat"}, {"image": "a.png", "question": "Who?"}])
    assert (as_plain(caption.prompt), caption.expected["content"]) == ("<image>", "A cat")
    assert "Who?" in as_plain(asked.prompt) and len(asked.prompt.images) == 1 and asked.expected is None


def test_a_table_lists_answers_as_text(tmp_path):
    (tmp_path / "rows.csv").write_text("""question,answers\nQ,"['A', 'B']"\nR,C\n""")
    data = settings(f"data.path={tmp_path / 'rows.csv'}")
    listed, single = read_questions(data.sources(data.path))
    assert (listed.alternatives, single.alternatives, single.expected["content"]) == (("A", "B"), (), "C")


def test_a_row_without_a_prompt_is_left_out_aloud(ask, messages):
    assert [question.prompt for question in ask([{"prompt": " ", "answer": "A"}, {"prompt": "Q"}])] == ["Q"]
    assert "1 row left out of the task metrics" in messages.text


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"text": "Once upon a time"}, "is raw text"),
        ({"input_ids": [1, 2]}, "holds token ids"),
        ({"problem": "Q", "solution": "A"}, "data.columns.prompt=<column>"),
        ({"prompt": "Q", "tools": "broken"}, "tools should be JSON"),
        ({"prompt": ""}, "no row with a prompt"),
    ],
)
def test_a_row_that_asks_nothing_clear_is_refused(ask, row, error):
    with pytest.raises(BadInput, match=error):
        ask([row])


def test_two_possible_answers_need_a_choice_unless_a_function_judges(ask):
    rows = [{"prompt": "Q", "answer": "A", "response": "B"}]
    with pytest.raises(BadInput, match=r"data.columns.completion=answer or data.columns.completion=response"):
        check_questions(load_metrics(["json"]), ask(rows))
    check_questions(load_metrics([lambda completions, answer: [1]]), ask(rows))
    assert ask(rows, "data.columns.completion=response")[0].expected["content"] == "B"
