"""The same examples give the same tokens in every form that people save them in."""

import csv
import gzip
import io
import json

import datasets
import pyarrow
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pyarrow import parquet

from launcher import BadInput
from launcher.data.readers import Reader, json_files, text_files
from launcher.recipe.schema import Source
from tests.support.corpora import corpus_of, targets, texts
from tests.support.tiny import write_jsonl

PAIRS = [("agent, secret", "007"), ('café; "x"', "NA"), ("two\nlines", "null"), ("long", "ab " * 22_000 + "end")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
LONG = "data.max_length=128k"


def table(rows=PAIRS, header=("prompt", "completion"), **options):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **options).writerows([header, *rows])
    return stream.getvalue()


def assert_is_the_clean_data(corpus):
    assert texts(corpus) == [f"<s>[user]\n{prompt}</s>\n[assistant]\n{reply}</s>\n" for prompt, reply in PAIRS]
    assert [targets(corpus, number) for number in range(4)] == [[f"{reply}</s>"] for _, reply in PAIRS]
    assert corpus.lengths[3] > 2**16


FORMS = {
    "clean.jsonl": LINES.encode(),
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "spaced.jsonl": LINES.replace("\n", "\r\n\r\n").encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "lines.json": LINES.encode(),
    "indented objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "clean.csv": table().encode(),
    "excel.CSV": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": table(delimiter=";").encode(),
    "declared.csv": f"sep=;\n{table(delimiter=';')}".encode(),
    "wide.tsv": table(delimiter="\t").encode("utf-16"),
    "header.csv": table(header=(" Question ", "ANSWER")).encode(),
    "title.csv": f"Support answers; March,\n,\n\n{table()},\n\n".encode(),
    "typed.csv": (
        "prompt, completion\n" + table(quoting=csv.QUOTE_ALL).partition("\n")[2].replace('","', '", "')
    ).encode(),
    "index.csv": table([(at, *pair, "") for at, pair in enumerate(PAIRS)], ("", "prompt", "completion", "")).encode(),
    "joined.csv": (table(PAIRS[:2]) + table(PAIRS[2:])).encode(),
    "packed.csv.gz": gzip.compress(table().encode("utf-16")),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(tmp_path, name, messages):
    (tmp_path / name).write_bytes(FORMS[name])
    assert_is_the_clean_data(corpus_of(tmp_path / name, LONG))
    notes = {"title.csv": "the header is on line 4", "joined.csv": "line 4 repeats the header"}
    assert notes[name] in messages.text if name in notes else "WARNING" not in messages.text


def test_parquet_and_saved_data_sets(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "data.parquet")
    assert_is_the_clean_data(corpus_of(tmp_path / "data.parquet", LONG))
    whole = datasets.Dataset.from_list(RECORDS)
    whole.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=whole.select([0]), dev=whole).save_to_disk(tmp_path / "several")
    assert_is_the_clean_data(corpus_of(tmp_path / "one", LONG))
    assert_is_the_clean_data(corpus_of(tmp_path / "several", LONG, "data.split=dev"))
    with pytest.raises(BadInput, match=r"no split 'test'.*dev, train"):
        corpus_of(tmp_path / "several", "data.split=test")


def test_a_hub_data_set_is_asked_for_as_written(tmp_path, monkeypatch):
    """The library reads a folder in the hub's layout as it reads the hub."""
    (tmp_path / "repository").mkdir()
    write_jsonl(tmp_path / "repository" / "validation.jsonl", RECORDS)
    asked, load = [], datasets.load_dataset

    def from_folder(path, name, revision, **options):
        asked.append((path, name, revision, options))
        return load(str(tmp_path / "repository"), cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert_is_the_clean_data(corpus_of("team/answers@v2", LONG, "data.split=validation", "data.subset=en"))
    assert asked[0] == ("team/answers", "en", "v2", {"split": "validation"})
    with pytest.raises(BadInput, match=r"no file or folder here.*Set data\.split"):
        corpus_of("team/answers")


def test_folders_globs_and_several_sources(tmp_path, messages):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "README.md").write_text("About these.")
    (tmp_path / "set" / "a.csv").write_text(table(PAIRS[:2]))
    write_jsonl(tmp_path / "set" / "b.json", RECORDS[2:])
    (tmp_path / "odd.csv").write_text(table(PAIRS[2:], ("Q", "A")))
    own = f"{{path:{tmp_path}/odd.csv,columns:{{prompt:q,completion:a}}}}"
    for path in (
        tmp_path / "set",
        tmp_path / "set/[ab].*",
        f"[{tmp_path}/set/a.csv, {tmp_path}/set/b.json]",
        f"[{tmp_path}/set/a.csv,{own}]",
    ):
        assert_is_the_clean_data(corpus_of(path, LONG))
    assert "README.md" in messages.text
    with pytest.raises(BadInput, match=r"Did you mean odd\.csv"):
        corpus_of(f"[{tmp_path}/set,{tmp_path}/od.csv]")


def test_a_folder_is_not_silently_read_as_something_else(tmp_path, messages):
    for name, rows in {"train.csv": PAIRS, "test.csv": PAIRS[:1]}.items():
        (tmp_path / name).write_text(table(rows))
    assert_is_the_clean_data(corpus_of(tmp_path, LONG))
    assert f"not being of data.split=train: {tmp_path / 'test.csv'}" in messages.text
    assert len(corpus_of(tmp_path, "data.split=test").lengths) == 1
    (tmp_path / "notes.txt").write_text("To do.")
    assert_is_the_clean_data(corpus_of(tmp_path, LONG))
    assert f"being no file of examples: {tmp_path / 'notes.txt'}" in messages.text


def test_a_line_inside_a_cell_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text(table([("Make columns\nquestion,context,answer\nplease", "done")]))
    assert targets(corpus_of(tmp_path / "a.csv")) == ["done</s>"]


def test_columns_of_ones_own_are_listed_from_under_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Answers, March;\n;\n" + table(PAIRS[:3], ("Asked", "Our reply"), delimiter=";"))
    with pytest.raises(BadInput, match=r"line 4 has no column that is known\. Its columns are 'Asked', 'Our reply'"):
        corpus_of(tmp_path / "a.csv")


def test_a_table_of_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "data.csv").write_text('Text\none, two; three\n"say ""hi"""\n')
    assert texts(corpus_of(tmp_path / "data.csv")) == ["<s>one, two; three</s>", '<s>say "hi"</s>']


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", table(PAIRS[:3]) + "one,two,three\n", "line 6 has 3 cells, and the header has 2"),
        ("a.csv", table(PAIRS[:3]) + "alone\n", "line 6 has 1 cells"),
        ("a.csv", table(PAIRS[:1]) + 'a,"never closed\nb,c\n', "line 3 has a quote that is not closed"),
        ("a.csv", "prompt,completion\né,é\n".encode() + b"caf\xe9,x\n", "line 3 is not UTF-8"),
        ("a.csv", "prompt,completion,,\nhi,Hello, you,", "line 2 has 4 cells"),
        ("a.csv", "prompt,prompt\na,b", "two columns named 'prompt'"),
        ("a.csv", "prompt,completion\n", "holds no examples"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 4 should go on with a comma"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 should go on with a comma"),
        ("a.jsonl", '{"text": "a"}\n' * 39 + '{"text": "b"\n{"text": "c"}\n', "line 40 is not valid JSON"),
        ("a.jsonl", LINES + '{"prompt": "a", "completion": null}', "line 5 has no value for completion"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "not a whole compressed file"),
        ("a.parquet", b"PAR1 and nothing", "cannot read"),
        ("a.xlsx", b"PK", "cannot read the workbook"),
        ("a.bin", b"\0\1\2", "is not text"),
    ],
    ids=lambda value: value if len(value) < 40 and isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(BadInput, match=complaint) as raised:
        corpus_of(tmp_path / name)
    assert name in str(raised.value)


def test_a_long_text_file_is_read_in_parts_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PART_CHARACTERS", 40)
    content = "".join(f"line {number} of a book\n" for number in range(20)) + "x" * 100
    (tmp_path / "book.txt.gz").write_bytes(gzip.compress(content.encode()))
    corpus = corpus_of(tmp_path / "book.txt.gz")
    assert len(corpus.lengths) > 8
    assert all(text.startswith("<s>") for text in texts(corpus))
    assert "".join(text.removeprefix("<s>") for text in texts(corpus)) == f"{content}</s>"


CELLS = st.text(st.sampled_from(list('ab 0,;|\t\n"\\[]{}é\u2028')), max_size=12)
ROWS = st.lists(st.tuples(CELLS, CELLS.map("r{}".format)), min_size=1, max_size=8)


def fields_in(file):
    return [(record.fields, record.line) for _, record in Reader([Source(path=str(file))])]


@given(
    ROWS, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"])
)
def test_any_table_reads_back_as_it_was_written(tmp_path_factory, rows, delimiter, encoding, line_end):
    # Such a cell can look like two rows of a TSV without quoting, and is then read so, with a warning.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set(cell) for row in rows for cell in row))
    file = tmp_path_factory.getbasetemp() / "property.csv"
    file.write_bytes(table(rows, delimiter=delimiter).replace("\n", line_end).encode(encoding))
    lines = [2 + at + sum("".join(row).count("\n") for row in rows[:at]) for at in range(len(rows))]
    assert fields_in(file) == [({"prompt": a, "completion": b}, line) for (a, b), line in zip(rows, lines, strict=True)]


@given(ROWS, st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_any_json_reads_back_wherever_the_blocks_end(tmp_path_factory, rows, indent, is_array, block):
    file, records = tmp_path_factory.getbasetemp() / "property.json", [{"a": a, "b": [b, 12345, True]} for a, b in rows]
    file.write_text(
        json.dumps(records, indent=indent) if is_array else "\n".join(json.dumps(one, indent=indent) for one in records)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK", block)
        assert [fields for fields, _ in fields_in(file)] == records
