"""A file is read by what it holds, and a folder as its files of examples."""

import bz2
import datetime
import gzip
import json
import lzma

import datasets
import huggingface_hub
import openpyxl
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from launcher import BadInput
from launcher.data.readers import Reader
from launcher.data.survey import Survey
from tests.support.corpora import settings
from tests.support.hub import TOKEN, stand_in_hub
from tests.support.in_process import read_prompts

ROWS = [{"prompt": "Is the café open?", "completion": "Yes, it’s 5 €."}, {"prompt": "Why?", "completion": "No idea."}]  # noqa: RUF001
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
TABLE = "".join(";".join(cells) + "\r\n" for cells in CELLS)


def reader_of(path, *overrides):
    data = settings(f"data.path={path}", *overrides)
    return Reader(data.sources(data.path), data.limit)


def rows_in(path, *overrides):
    return [record.fields for _, record in reader_of(path, *overrides)]


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for cells in rows:
            sheet.append(cells)
    book.save(file)
    return file


FILES = {
    "rows.jsonlines": LINES,
    "rows": LINES,
    "rows.csv": LINES,
    "rows.log": json.dumps(ROWS, indent=2),
    "rows.jsonl": TABLE,
    "rows.dat": TABLE,
    "exported.xls": TABLE,
    "titled.txt": f"Support answers\r\n\r\n{TABLE}",
    "windows.csv": TABLE.encode("cp1252"),
    "windows.jsonl": LINES.encode("cp1252"),
    "unicode.txt": TABLE.replace(";", "\t").encode("utf-16"),
    "rows.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "rows.csv.xz": lzma.compress(TABLE.encode()),
    "rows.csv.bz2": bz2.compress(TABLE.encode()),
    "packed.jsonl": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_the_same_rows_are_read_whatever_the_suffix_and_the_encoding(tmp_path, name):
    written(tmp_path, {name: FILES[name], "fetch.py": "KEY = 'secret'\n", "notes.txt": "Ask about these.\n"})
    assert rows_in(tmp_path / name) == rows_in(tmp_path) == ROWS


def test_parquet_and_workbooks_need_no_suffix(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "part-0")
    assert rows_in(tmp_path / "part-0") == rows_in(workbook(tmp_path / "download", Sheet1=CELLS)) == ROWS


@pytest.mark.parametrize(
    ("encoding", "reply"),
    [
        ("cp1252", "£5"),
        ("cp1250", "Przesyłka dotrze jutro, dziękuję za cierpliwość."),
        ("cp1251", "Ваш заказ уже в пути и прибудет завтра."),
        ("cp932", "明日届きます。ありがとうございます。"),
    ],
)
def test_windows_code_pages(tmp_path, encoding, reply):
    written(tmp_path, {"a.csv": f'prompt,completion\r\nAnd?,"{reply}"\r\n'.encode(encoding)})
    assert rows_in(tmp_path / "a.csv")[0]["completion"] == reply


@pytest.mark.parametrize("name", ["rows.jsonl.zst", "rows.csv.xz", "rows.csv.bz2"])
@pytest.mark.parametrize("damage", [lambda raw: raw[:-9], lambda raw: raw[:12] + bytes(20) + raw[32:]])
def test_a_damaged_compressed_file_is_named(tmp_path, name, damage):
    with pytest.raises(BadInput, match=name):
        rows_in(written(tmp_path, {name: damage(FILES[name])}) / name)


@pytest.mark.parametrize("content", ['{"a": "x", "b": "y"}\n{"a": "z", "b": "w"}\n', "a,b\nx,y\nz,w\n"])
def test_rows_of_unknown_columns_under_an_unknown_suffix_are_asked_about(tmp_path, content):
    written(tmp_path, {"export": content, "notes.md": "Some notes."})
    for path in (tmp_path / "export", tmp_path):
        with pytest.raises(BadInput, match=r"data\.format=text"):
            rows_in(path)
        assert rows_in(path, "data.format=text")[0] == {"text": content}
        named = rows_in(path, "data.columns.prompt=a", "data.columns.completion=b")
        assert named == [{"a": "x", "b": "y"}, {"a": "z", "b": "w"}]


def test_a_sheet_is_found_by_its_examples_or_by_name(tmp_path):
    notes = [["Filled in by support"], ["Do not edit"]]
    file = workbook(tmp_path / "a.xlsx", Notes=notes, Empty=[], Answers=[["Answers, 2025"], [], *CELLS, [], []])
    assert rows_in(file) == ROWS
    assert [record.place for _, record in reader_of(file)] == [f"{file}, row 4", f"{file}, row 5"]
    workbook(file, January=CELLS[:2], February=[CELLS[0], CELLS[2]])
    with pytest.raises(BadInput, match=r"several sheets: 'January', 'February'.*data\.split"):
        rows_in(file)
    assert rows_in(file, "data.split=february") == ROWS[1:]
    with pytest.raises(BadInput, match="Did you mean February"):
        rows_in(file, "data.split=Febuary")


def test_cells_are_the_text_that_they_show(tmp_path):
    cells = [42, 0.1 + 0.2, True, datetime.date(2025, 3, 1), "007", "two\nlines", None]
    file = workbook(tmp_path / "a.xlsx", Sheet=[[None, "prompt", "completion"], *([None, "q", cell] for cell in cells)])
    assert [row["completion"] for row in rows_in(file)] == ["42", "0.3", "TRUE", "2025-03-01", "007", "two\nlines", ""]


def test_a_folder_of_source_code_stays_text(tmp_path):
    files = {"main.py": "a\tb\nc\td\ne\tf\n", "package.json": '{"name": "demo"}', "README.md": "About."}
    assert sorted(row["text"] for row in rows_in(written(tmp_path, files))) == sorted(files.values())


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_nothing_that_a_run_wrote_is_data(tmp_path, monkeypatch, pattern):
    record = json.dumps({"version": 2, "settings": {}, "finished": True})
    own = {"run.json": record, "metrics.jsonl": '{"step": 1}\n', "model/README.md": "A card.", "slurm-7.log": "Log."}
    files = {f"{run}{name}": content for run in ("runs/train-1/", "") for name, content in own.items()}
    files |= {"exported/shardfit.json": "{}", "exported/README.md": "A card.", "cache/rows/a.jsonl": LINES}
    monkeypatch.setenv("SHARDFIT_CACHE", str(tmp_path / "cache"))
    assert rows_in(written(tmp_path, files | {"book.txt": "A book."}) / pattern) == [{"text": "A book."}]


def test_a_glob_works_in_a_folder_with_brackets(tmp_path, monkeypatch):
    monkeypatch.chdir(written(tmp_path / "proj [v2]", {"a.jsonl": LINES}))
    assert rows_in("*.jsonl") == ROWS


def test_a_hub_data_sets_first_rows_go_by_its_commit_and_keep_their_images(monkeypatch):
    commits = {"a" * 40: ROWS, "b" * 40: [ROWS[1] | {"picture": Image.new("RGB", (3, 2), "red")}]}
    streamed = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, revision, **options: streamed.append(1) or commits[revision]
    )
    with stand_in_hub() as hub:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        hub.repositories["team/answers"] = {"private": False, "files": {}, "commit": "a" * 40}
        assert rows_in("team/answers", "data.limit=5") == rows_in("team/answers", "data.limit=5") == ROWS
        assert len(streamed) == 1
        hub.repositories["team/answers"]["commit"] = "b" * 40
        assert "picture, which holds media" in Survey.of(reader_of("team/answers", "data.limit=5"), 100).problem
        reader = reader_of("team/answers", "data.limit=5", "data.columns.images=picture")
        (stored,) = Survey.of(reader, 100).image_files.values()
        stored.unlink()
        assert list(Survey.of(reader, 100).image_files.values()) == [stored]
        assert Image.open(stored).getpixel((0, 0)) == (255, 0, 0)
        assert len(streamed) == 3
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert [row["prompt"] for row in rows_in("team/answers", "data.limit=5")] == ["Why?"]
    with pytest.raises(BadInput, match="cannot be reached"):
        rows_in("team/answers", "data.limit=6")


QUESTIONS = ["Where is my order?", "Hello, do you sell tandems?", "Can I return it?"]
PROMPT_FILES = {
    "bare.csv": "".join(f'"{question}"\r\n' for question in QUESTIONS),
    "unquoted.csv": "\n".join(QUESTIONS),
    "headed.csv": "\n".join(["Ticket", *QUESTIONS]),
    "list.json": json.dumps(QUESTIONS),
    "list.txt": json.dumps(QUESTIONS),
    "rows": "".join(json.dumps({"question": question}) + "\n" for question in QUESTIONS),
    "lines.txt.gz": gzip.compress("\n".join(QUESTIONS).encode()),
}


@pytest.mark.parametrize("name", PROMPT_FILES)
def test_a_file_of_prompts_loses_none(tmp_path, name):
    assert read_prompts(written(tmp_path, {name: PROMPT_FILES[name]}) / name, settings()) == QUESTIONS


def test_prompts_from_a_workbook_and_by_the_runs_template(tmp_path):
    assert read_prompts(workbook(tmp_path / "a.xlsx", Sheet=[[one] for one in QUESTIONS]), settings()) == QUESTIONS
    data = settings("data.path=tickets.csv", "data.columns.prompt={Subject}: {Body}", "data.columns.completion=Reply")
    written(tmp_path, {"new.csv": "Subject,Body\nBell,It is loose.\n", "plain.csv": "prompt\nHello\n"})
    assert read_prompts(tmp_path / "new.csv", data) == ["Bell: It is loose."]
    assert read_prompts(tmp_path / "plain.csv", data) == ["Hello"]
    with pytest.raises(BadInput, match="could be a prompt or the column's name"):
        read_prompts(written(tmp_path, {"words.csv": "bell\nchain\ntyre\n"}) / "words.csv", data)


@pytest.mark.parametrize("name", ["license-questions.jsonl", "citation.csv"])
def test_examples_about_licences_are_still_examples(tmp_path, name):
    files = {name: LINES if name.endswith("jsonl") else TABLE, "LICENSE": "Do as you like.", "README.md": "About."}
    assert rows_in(written(tmp_path, files)) == ROWS


@pytest.mark.parametrize("name", ["testing.jsonl", "Evaluation data.jsonl", "testset/part-1.jsonl", "held_out.jsonl"])
def test_a_folders_test_split_is_not_trained_on_under_a_longer_name(tmp_path, name):
    written(tmp_path, {"training_data.jsonl": LINES, "unit-testing-faq.jsonl": LINES, name: '{"text": "Unseen."}'})
    assert rows_in(tmp_path) == 2 * ROWS


@pytest.mark.parametrize("content", [json.dumps(["A text."] * 50, indent=2), '{"prompt": "a 5" nail"}\n' + LINES])
def test_json_under_another_suffix_is_never_silently_plain_text(tmp_path, content):
    file = written(tmp_path, {"export.txt": content}) / "export.txt"
    with pytest.raises(BadInput, match=r"looks like JSON.*data\.format=text"):
        rows_in(file)
    assert rows_in(file, "data.format=text") == [{"text": content}]


def test_the_rule_of_a_markdown_table_is_no_example(tmp_path):
    file = written(tmp_path, {"faq.md": "| Question | Answer |\n|---|:---:|\n| Rye? | Yes. |\n"}) / "faq.md"
    assert [row["Answer"].strip() for row in rows_in(file)] == ["Yes."]
