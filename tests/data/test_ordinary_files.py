"""Files as other tools write them, and files that could be read in two ways."""

import json
import pickle

import pandas
import pytest

from launcher import BadInput, load_recipe
from launcher.data.messages import WrittenNumber
from tests.support.corpora import corpus_of, targets, texts
from tests.support.tiny import write_jsonl
from tests.support.tokenizer import chat

RECORDS = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "Bye", "completion": "See you"}]
TABLE = pandas.DataFrame(RECORDS)


def rendered(*pairs):
    return [f"<s>[user]\n{prompt}</s>\n[assistant]\n{reply}</s>\n" for prompt, reply in pairs]


def read(folder, name, text, *overrides):
    (folder / name).write_bytes(text.encode())
    return corpus_of(folder / name, *overrides)


FORMS = {
    **{f"{orient}.json": TABLE.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
    "named rows.json": TABLE.set_axis(["a", "b"]).to_json(),
    "lists.json": json.dumps(TABLE.to_dict("list")),
    "wrapped.json": json.dumps({"data": RECORDS}, indent=2),
    "described.json": json.dumps({"version": 2, "tags": ["a"], "examples": RECORDS}),
    "conversations.json": json.dumps({"conversations": [chat(*one.values()) for one in RECORDS]}),
    "nan.jsonl": "".join(json.dumps(one | {"context": float("nan"), "image": float("nan")}) + "\n" for one in RECORDS),
    "excel.txt": TABLE.to_csv(sep="\t", index=False, lineterminator="\r\n"),
    "commas.txt": TABLE.to_csv(index=False),
    "lines.jsonl.txt": TABLE.to_json(orient="records", lines=True),
    "array.txt": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_examples(tmp_path, name):
    assert texts(read(tmp_path, name, FORMS[name])) == rendered(("Hi", "Hello"), ("Bye", "See you"))


@pytest.mark.parametrize(
    "example",
    [
        RECORDS[0],
        chat("Hi", "Hello"),
        {"prompt": chat("Hi")["messages"], "completion": chat("", "Hello")["messages"][1:]},
    ],
)
def test_a_file_of_one_example_is_not_taken_for_a_table(tmp_path, example):
    assert texts(read(tmp_path, "one.json", json.dumps(example))) == rendered(("Hi", "Hello"))


def test_a_number_is_an_answer_as_it_is_written(tmp_path):
    lines = "".join(f'{{"question": "?", "answer": {number}}}\n' for number in ("0.5", "2.50", "1e3", "7"))
    corpus = read(tmp_path, "numbers.jsonl", lines)
    assert [targets(corpus, at) for at in range(4)] == [["0.5</s>"], ["2.50</s>"], ["1e3</s>"], ["7</s>"]]
    assert pickle.loads(pickle.dumps(WrittenNumber("2.50"))).text == "2.50"  # As it reaches a tokenizing process.


def test_a_text_stays_a_text_and_one_like_a_table_is_asked_about(tmp_path):
    assert texts(read(tmp_path, "prose.txt", "Text, like this,\nis prose.\n")) == [
        "<s>Text, like this,\nis prose.\n</s>"
    ]
    assert len(read(tmp_path, "excel.txt", FORMS["excel.txt"], "data.format=text").lengths) == 1
    with pytest.raises(BadInput, match=r"pairs.txt looks like a table.*data.format=text"):
        read(tmp_path, "pairs.txt", "Q\tA\nHi\tHello\nBye\tSee you\n")
    assert len(corpus_of(tmp_path / "pairs.txt", "data.format=text").lengths) == 1
    named = corpus_of(tmp_path / "pairs.txt", "data.columns.prompt=Q", "data.columns.completion=A")
    assert texts(named) == rendered(("Hi", "Hello"), ("Bye", "See you"))


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hello" in French?', "Bonjour"), ("Bye", "Salut")],
        [("Quote Hamlet", '"To be or not to be'), ("And then", 'that is the question"'), ("Hi", "Hello")],
    ],
)
def test_a_tsv_without_quoting_keeps_its_rows_and_its_marks(tmp_path, pairs, messages):
    text = "".join("\t".join(row) + "\n" for row in [("prompt", "completion"), *pairs])
    assert texts(read(tmp_path, "bare.tsv", text)) == rendered(*pairs)
    assert "each line is read as one row" in messages.text


def test_a_tsv_with_quoting_keeps_its_indented_cells(tmp_path):
    pairs = [('Say "if"', "if x:\n\treturn"), ("Hi", "Hello")]
    text = pandas.DataFrame(pairs, columns=["prompt", "completion"]).to_csv(sep="\t", index=False)
    assert texts(read(tmp_path, "quoted.tsv", text)) == rendered(*pairs)


def test_a_row_with_a_known_word_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(BadInput, match=r"Its columns are 'title', 'body', 'type'.*data\.columns\."):
        read(tmp_path, "posts.csv", "title,body,type\nA,first,text\nB,second,image\n")


def test_an_empty_question_is_dropped_and_a_missing_instruction_is_named(tmp_path, messages):
    rows = [{"instruction": "Translate", "input": "chat"}, {"instruction": None, "input": ""}, {"input": "chien"}]
    corpus = corpus_of(write_jsonl(tmp_path / "rows.jsonl", [row | {"output": "pet"} for row in rows]))
    assert texts(corpus) == rendered(("Translate\n\nchat", "pet"), ("chien", "pet"))
    assert f"1 example dropped for having an empty question; the first is {tmp_path / 'rows.jsonl'}:2" in messages.text
    assert "no instruction on line 2, 3" in messages.text


@pytest.mark.parametrize("beside", [["data.jsonl"], ["train.jsonl", "desktop.ini"], ["train.jsonl", "make.py"]])
def test_held_out_data_in_a_folder_is_not_trained_on(tmp_path, beside, messages):
    write_jsonl(tmp_path / "test.jsonl", RECORDS[1:])
    assert texts(corpus_of(tmp_path)) == rendered(("Bye", "See you"))
    for name in beside:
        write_jsonl(tmp_path / name, RECORDS[:1])
    found = texts(corpus_of(tmp_path))
    assert rendered(("Hi", "Hello"))[0] in found and not any("Bye" in text for text in found)
    assert len(found) == (2 if "make.py" in beside else 1)
    assert f"not being of data.split=train: {tmp_path / 'test.jsonl'}" in messages.text


def test_an_error_escapes_a_recipes_control_bytes(tmp_path):
    (tmp_path / "shared.yaml").write_text('model: {name: any}\n"a\\e]0;T\\a\\x9b2J": 1\n')
    with pytest.raises(BadInput) as raised:
        load_recipe(tmp_path / "shared.yaml")
    assert r"a\x1b]0;T\x07\x9b2J" in raised.value.describe()
