"""The file of `generate --to`: its lines, resuming it, what it refuses, and training on it."""

import datetime
import decimal
import io
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from launcher.data.readers import Reader
from launcher.data.survey import Survey
from launcher.errors import BadInput, Refusal, RunFailed
from launcher.results.generation.prompt_files import read_prompt_rows
from launcher.results.generation.reply_file import ReplyFile
from tests.support.corpora import corpus_of, settings, texts
from tests.support.image_data import noise
from tests.support.tiny import VOCABULARY, read_jsonl, write_jsonl
from tests.support.tokenizer import chat

ROWS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(["", "a", " ", "é", "c", ""])]
SETTINGS = {"model": "one", "decoding": (256, 0.0)}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return tmp_path / "rows.jsonl"


def opened(source, *overrides, to="out.jsonl", **changes):
    rows = read_prompt_rows(source, settings(*overrides))
    return ReplyFile(source.parent / to, rows, SETTINGS | changes), rows


def fill(source, *overrides, cut=(), **options):
    """Answer the rows that have no reply yet, and return the file's lines."""
    file, rows = opened(source, *overrides, **options)
    with file:
        for number in range(len(file.done()), len(rows)):
            file.add({"reply": f"R{number}", "is_cut": number in cut})
    return read_jsonl(file.path)


def test_each_row_has_its_line_in_order(source):
    replies = ["", "R0", "", "R1", "R2", ""]
    expected = [row | {"reply": reply, "is_cut": False} for row, reply in zip(ROWS, replies, strict=True)]
    assert fill(source, to="new/out.jsonl") == expected
    with opened(source, to="new/out.jsonl")[0] as file:
        assert file.done() == [{"reply": f"R{number}", "is_cut": False} for number in range(3)]


@pytest.mark.parametrize(
    ("name", "text", "overrides", "columns"),
    [
        ("a.txt", "One?\n\nTwo?\n", [], [{"prompt": "One?"}, {"prompt": "Two?"}]),
        ("a.csv", "Id;Question;Note\n007;One?;\n", [], [{"Id": "007", "Question": "One?", "Note": ""}]),
        ("a.csv", "A,B\nx,y\n", ["data.columns.prompt={A}?", "data.ignore_columns=B"], [{"A": "x", "B": "y"}]),
        ("a.jsonl", '{"prompt": "Q", "x": NaN, "y": [Infinity]}', [], [{"prompt": "Q", "x": None, "y": ["inf"]}]),
        ("a.jsonl", '{"prompt": "Q", "x": "\\ud83d \\u2028"}', [], [{"prompt": "Q", "x": "\ud83d \u2028"}]),
    ],
)
def test_columns_are_kept_as_they_were_saved(tmp_path, name, text, overrides, columns):
    (tmp_path / name).write_text(text)
    expected = [row | {"reply": f"R{number}", "is_cut": False} for number, row in enumerate(columns)]
    assert fill(tmp_path / name, *overrides) == expected
    assert fill(tmp_path / name, *overrides) == expected


def test_a_number_keeps_its_digits(source):
    source.write_text('{"prompt": "Q", "price": 2.50, "id": 0.12345678901234567890123}')
    fill(source)
    assert '"price": 2.50, "id": 0.12345678901234567890123,' in source.with_name("out.jsonl").read_text()


def test_parquets_types_become_json_and_its_images_can_be_trained_on(tmp_path):
    noise((8, 8)).save(png := io.BytesIO(), "PNG")
    row = {"question": "Q", "image": {"bytes": png.getvalue(), "path": None}, "blob": b"\0\1", "score": float("nan")}
    row |= {"day": datetime.date(2024, 2, 1), "at": datetime.datetime(2024, 2, 1, 9), "price": decimal.Decimal("1.5")}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"none": None}]), tmp_path / "a.parquet")
    (line,) = fill(tmp_path / "a.parquet")
    assert line.pop("image")["bytes"].startswith("data:image/png;base64,")
    expected = {"question": "Q", "blob": "data:application/octet-stream;base64,AAE=", "score": None, "none": None}
    expected |= {"day": "2024-02-01", "at": "2024-02-01T09:00:00", "price": 1.5, "reply": "R0", "is_cut": False}
    assert line == expected
    (image,) = survey(tmp_path / "out.jsonl").image_files.values()
    assert image.read_bytes() == png.getvalue()


def test_a_column_with_a_fields_name_is_kept_under_another(source):
    first = fill(source)
    second = fill(source.with_name("out.jsonl"), to="second.jsonl", cut=[0])
    assert second[1] == {"id": 1, "prompt": "a", "input_reply": "R0", "input_is_cut": False} | {
        "reply": "R0",
        "is_cut": True,
    }
    for _ in range(2):
        third = fill(source.with_name("second.jsonl"), to="third.jsonl")
        assert [line["input_reply"] for line in third] == [line["reply"] for line in first]
        assert [line["input_input_is_cut"] for line in third] == [line["is_cut"] for line in second]


def test_a_file_that_was_cut_anywhere_resumes(source):
    write_jsonl(source, [row | {"reply": "old"} for row in ROWS[2:]])
    fill(source)
    out = source.with_name("out.jsonl")
    whole = out.read_bytes()
    inside_a_line = whole.index("é".encode()) + 1
    for length in [1, inside_a_line, *(at + by for at, byte in enumerate(whole) if byte == 10 for by in (-9, 0, 1))]:
        out.write_bytes(whole[:length] + b"\0" * (length == inside_a_line))
        fill(source)
        assert out.read_bytes() == whole, length


def test_rows_may_be_added_to_the_input(source):
    write_jsonl(source, ROWS[:2])
    fill(source)
    write_jsonl(source, ROWS)
    assert [line["reply"] for line in fill(source)] == ["", "R0", "", "R1", "R2", ""]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS[:4],
        [*ROWS[:3], ROWS[4], ROWS[3], ROWS[5]],
        [*ROWS[:3], {"prompt": "é"}, *ROWS[4:]],
        [*ROWS[:3], ROWS[3] | {"system": "S"}, *ROWS[4:]],
    ],
)
def test_other_rows_are_refused(source, rows):
    before = fill(source)
    write_jsonl(source, rows)
    with pytest.raises(BadInput, match=r"line [45] is not row [45] of"):
        fill(source)
    assert read_jsonl(source.with_name("out.jsonl")) == before


def test_other_settings_are_refused_until_the_file_is_deleted(source):
    before = fill(source)
    with pytest.raises(BadInput, match="made with model='one', and this command has 'two'"):
        fill(source, model="two")
    with pytest.raises(BadInput, match="replies to other prompts"):
        fill(source, "data.columns.prompt={prompt}?")
    assert read_jsonl(source.with_name("out.jsonl")) == before
    source.with_name("out.jsonl").unlink()
    assert fill(source, model="two") == before


def test_the_users_files_are_never_written(source):
    fill(source)
    source.with_name("link.jsonl").symlink_to(source)
    for name in ("out.jsonl", "mine.jsonl", "mine.csv"):
        source.with_name(name).write_text('{"mine": 1}')
    before = {file: file.read_bytes() for file in source.parent.iterdir()}
    errors = {"rows.jsonl": "itself", "link.jsonl": "itself", "out.jsonl": "line 1 is not row 1"}
    errors |= {"mine.jsonl": "no record", "mine.csv": "should end in .jsonl", "mine.csv/a.jsonl": "cannot write"}
    for name, error in errors.items():
        with pytest.raises(BadInput, match=error):
            fill(source, to=name)
    with opened(source, to="never.jsonl")[0] as file:
        assert file.done() == []
    assert {file: file.read_bytes() for file in source.parent.iterdir()} == before


def test_one_command_writes_at_a_time_through_any_process(source):
    with opened(source)[0] as file:
        file.done()
        with pytest.raises(Refusal, match="another command is writing"):
            fill(source)
        copy = pickle.loads(pickle.dumps(file))
        copy.add({"reply": "first", "tokens": [1]})
        assert file.done() == [{"reply": "first", "tokens": [1]}]
        file.add({"reply": "second"})
        with pytest.raises(RunFailed, match="changed by another program"):
            copy.add({"reply": "again"})
    assert [line["reply"] for line in fill(source)] == ["", "first", "", "second", "R2", ""]


def survey(path, *overrides):
    data = settings(f"data.path={path}", *overrides)
    return Survey.of(Reader(data.sources(data.path)), VOCABULARY)


@pytest.mark.parametrize(
    ("row", "choice", "question"),
    [
        ({"prompt": "Q", "id": 1}, None, "Q"),
        ({"text": "Q"}, None, "Q"),
        ({"instruction": "Q", "input": "C"}, None, "Q\n\nC"),
        (chat("Q"), None, "Q"),
        (chat("Q", "A"), "data.columns.completion=reply", "Q"),
        ({"question": "Q", "answer": "A"}, "data.columns.completion=reply", "Q"),
        ({"instruction": "Q", "output": "A"}, "data.columns.output=reply", "Q"),
    ],
)
def test_the_file_is_training_data(source, row, choice, question):
    write_jsonl(source, [row])
    fill(source)
    out = source.with_name("out.jsonl")
    if choice:
        with pytest.raises(BadInput, match=f"has a generated reply, and another.*{choice}.*ignore_columns=reply"):
            survey(out)
        assert texts(corpus_of(out, "data.ignore_columns=reply")) == ["<s>[user]\nQ</s>\n[assistant]\nA</s>\n"]
    for ignored in ("[]", "is_cut"):
        corpus = corpus_of(out, *filter(None, [choice]), f"data.ignore_columns={ignored}")
        assert texts(corpus) == [f"<s>[user]\n{question}</s>\n[assistant]\nR0</s>\n"]


def test_a_cut_reply_of_the_base_does_not_stop_training(source):
    row = {"prompt": "Q", "reply": "A", "is_cut": False, "base_reply": "B"}
    write_jsonl(source, [row | {"base_is_cut": is_cut} for is_cut in (True, False)])
    assert survey(source).problem is None
    assert "base_is_cut=true" in survey(source, "data.columns.completion=base_reply").problem


def test_training_leaves_out_rows_without_a_reply_and_asks_about_cut_ones(source):
    fill(source, cut=[1])
    out = source.with_name("out.jsonl")
    assert "cut off at --max-new-tokens (1 of 6 rows)" in survey(out).problem
    assert "data.drop_rows.is_cut=true" in survey(out).problem
    assert survey(out, "data.drop_rows.is_cut=true").problem is None
    assert [text[-7:-5] for text in texts(corpus_of(out, "data.drop_rows.is_cut=true"))] == ["R0", "R2"]
