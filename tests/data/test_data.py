import errno
import itertools
import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import BadInput
from launcher.data import tokenizing
from launcher.data.batches import assign_micro_batches, make_sequences
from launcher.data.corpus import load_corpus
from launcher.data.encoding import Encoder
from launcher.data.packing import pack_in_order, pack_tightly
from launcher.data.readers import Reader
from launcher.parallel.mesh import Layout
from tests.support.corpora import corpus_of, recipe_with, settings, targets, texts
from tests.support.tiny import VOCABULARY, write_jsonl
from tests.support.tokenizer import TEMPLATE, chat, make_tokenizer


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


def test_each_reply_and_its_end_token_are_targets_though_padding_is_the_same_token(file):
    corpus = corpus_of(write_jsonl(file, [chat("a", "one", "say one", " one "), chat("b", "x", "c", "longer")]))
    assert [targets(corpus, 0), targets(corpus, 1)] == [["one</s>", "one</s>"], ["x</s>", "longer</s>"]]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, ["why|first</s>", "why|second</s>"]),
        (
            TEMPLATE.replace("m.content | trim", "m.content if loop.last else m.content.split('|')[-1]"),
            ["first</s>", "why|second</s>"],
        ),
        (TEMPLATE.replace("{{ eos_token }}", " {{ eos_token }}"), ["why|first </s>", "why|second </s>"]),
        (TEMPLATE.replace("{{ eos_token }}", "#"), ["why|first</s>", "why|second</s>"]),
    ],
    ids=["no template", "rewrites earlier turns", "space before the end", "no end token"],
)
def test_replies_are_found_under_any_template(file, template, expected):
    write_jsonl(file, [chat("why|first", "why|first", "again", "why|second")])
    assert targets(corpus_of(file, template=template)) == expected


def test_train_on_all(file):
    corpus = corpus_of(write_jsonl(file, [chat("a", "b")]), "data.train_on=all")
    assert targets(corpus) == texts(corpus)


def test_one_start_token_though_template_tokenizer_and_text_each_add_one(file):
    corpus = corpus_of(write_jsonl(file, [chat("a", "b"), {"text": "plain"}, {"text": "<s>marked</s>"}]))
    assert texts(corpus) == ["<s>[user]\na</s>\n[assistant]\nb</s>\n", "<s>plain</s>", "<s>marked</s>"]


def test_rows_left_without_a_target_are_counted_and_none_left_is_an_error(file, messages):
    long_prompt = chat("x" * 50, "yes")
    corpus = corpus_of(write_jsonl(file, [long_prompt, chat("a", "b" * 50), long_prompt]), "data.max_length=30")
    assert corpus.lengths.tolist() == [30]
    assert "2 examples dropped" in messages.text
    assert "1 example cut" in messages.text
    with pytest.raises(BadInput, match=r"no example .* has a target within data.max_length=30"):
        corpus_of(write_jsonl(file, [long_prompt]), "data.max_length=30")


def test_long_text_is_split_and_its_end_token_stays_a_target(file):
    corpus = corpus_of(write_jsonl(file, [{"text": "abcdefg"}]), "data.max_length=4")
    assert texts(corpus) == ["<s>abc", "<s>def", "<s>g</s>"]
    assert texts(corpus_of(file, "data.max_length=4", "data.start_each_piece=false")) == ["<s>abc", "defg", "g</s>"]


def test_token_ids_keep_their_labels_and_lose_their_padding(file):
    write_jsonl(file, [{"input_ids": [0, 5, 6, 7], "labels": [-100, -100, 9, 7], "attention_mask": [0, 1, 1, 1]}])
    data = settings(f"data.path={file}")
    corpus = load_corpus(Reader(data.sources(data.path)), Encoder(data, tokenizer=None), VOCABULARY)
    assert corpus.document(0).tolist() == [[5, -100], [6, 9], [7, 7]]


def test_a_folder_is_read_in_order_and_files_that_are_not_text_are_named(tmp_path, messages):
    for name, content in {"b.py": b"x = 1\r\n", "a/c.json": b"{}", "d.png": b"\x89PNG\0", ".git/e": b"no"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert texts(corpus_of(tmp_path)) == ["<s>{}</s>", "<s>x = 1\n</s>"]
    assert "d.png" in messages.text
    assert texts(corpus_of(tmp_path / "*.py")) == ["<s>x = 1\n</s>"]


def test_a_folder_of_json_files_is_examples_and_not_text(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.json").write_text(json.dumps([{"text": name}]))
    assert texts(corpus_of(tmp_path)) == texts(corpus_of(tmp_path / "*.json")) == ["<s>a</s>", "<s>b</s>"]


CLEAN = '{"text": "café 007"}\n{"text": "null"}\n'


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"{'text': 'a'}", "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": true}', "text should be text"),
        (b'{"body": "a"}', "data.columns.text"),
        (b'{"text": "a", "input_ids": [3]}', "data.format=tokens|text"),
        (b'{"input_ids": [3, 101]}', "tokens are 0 to 100"),
        (b'{"input_ids": [3, 4], "labels": [4]}', "should match"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "messages[0] needs a role"),
        (b'{"messages": [{"role": "user"}]}', "messages[0].content"),
        (b"3", "should be an object"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(file, line, complaint):
    file.write_bytes(CLEAN.encode() + b"\n" + line)
    with pytest.raises(BadInput) as raised:
        corpus_of(file)
    assert f"{file}, line 4" in str(raised.value)
    assert complaint in str(raised.value)
    assert len(corpus_of(file, "data.limit=2").lengths) == 2


def test_the_cache_follows_content_template_and_length(file):
    first = corpus_of(write_jsonl(file, [chat("a", "b")]))
    assert corpus_of(file).folder == first.folder
    others = [corpus_of(file, template=None), corpus_of(file, "data.max_length=99")]
    others.append(corpus_of(write_jsonl(file, [chat("a", "c")])))
    assert len({corpus.folder for corpus in [first, *others]}) == 4


def test_a_copy_elsewhere_shares_the_cache_and_is_named_by_its_own_place(file, tmp_path):
    first = corpus_of(write_jsonl(file, [{"text": "a"}, {"text": "b"}]))
    (tmp_path / "copy.csv").write_text("text\n\na\nb")
    copy = corpus_of(tmp_path / "copy.csv")
    assert (copy.folder, copy.place(1)) == (first.folder, f"{tmp_path / 'copy.csv'}:4")


def test_a_date_in_the_template_is_the_recipes_and_not_todays(file):
    write_jsonl(file, [chat("a", "b")])
    template = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
    assert texts(corpus_of(file, template=template))[0].startswith("01 Jan 2025<s>")
    assert texts(corpus_of(file, "data.date=2024-07-26", template=template))[0].startswith("26 Jul 2024<s>")


def test_several_processes_give_the_same_tokens_and_name_the_same_row(file, monkeypatch, tmp_path, messages):
    examples = [chat(f"say {n}", "x" * (n % 70)) for n in range(1, 400)]
    alone = corpus_of(write_jsonl(file, examples), "data.max_length=80")
    monkeypatch.setenv("SHARDFIT_CACHE", str(tmp_path))
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr(tokenizing, "usable_cores", lambda: {0, 1, 2})
    together = corpus_of(file, "data.max_length=80")
    assert (together.summary, together.example_numbers.tolist()) == (alone.summary, alone.example_numbers.tolist())
    assert "5 examples dropped" in messages.text
    assert f"the first is {file}:70." in messages.text
    with pytest.raises(BadInput, match="line 300: the chat template rejects this conversation: no"):
        corpus_of(file, template=TEMPLATE + "{{ raise_exception('no') if messages[0].content == 'say 300' }}")


def test_jobs_that_start_together_tokenize_once(file, monkeypatch):
    write_jsonl(file, [{"text": "only once"}])
    data, calls, write = settings(f"data.path={file}"), [], tokenizing.write_corpus
    monkeypatch.setattr(
        "launcher.data.corpus.write_corpus", lambda *args: (calls.append(1), time.sleep(0.5), write(*args))
    )

    def load(_):
        return load_corpus(Reader(data.sources(data.path)), Encoder(data, make_tokenizer), VOCABULARY).folder

    with ThreadPoolExecutor(3) as pool:
        assert (len(set(pool.map(load, range(3)))), len(calls)) == (1, 1)


@given(st.lists(st.integers(1, 50), max_size=60), st.sampled_from([pack_in_order, pack_tightly]))
def test_packing_places_every_document_once_within_the_limit(lengths, pack):
    rows = pack(lengths, 50)
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in row) <= 50 for row in rows)


def test_tight_packing_wastes_little():
    chance = random.Random(0)
    lengths = [min(2048, int(chance.lognormvariate(5.7, 0.8)) + 10) for _ in range(3000)]
    assert sum(lengths) / (2048 * len(pack_tightly(lengths, 2048))) > 0.98


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 4))
def test_dealing_gives_equal_pass_counts_and_every_row_once(sizes, ranks, micro_batch_size):
    hands = assign_micro_batches(
        sizes, ranks, Layout(data=ranks).micro_batches(len(sizes), micro_batch_size), micro_batch_size
    )
    assert len({len(hand) for hand in hands}) == 1
    assert sorted(index for hand in hands for part in hand for index in part) == list(range(len(sizes)))
    assert all(len(part) <= micro_batch_size for hand in hands for part in hand)
    assert sum(any(hand) for hand in hands) == min(ranks, len(sizes))


def test_each_epoch_has_every_row_once_in_a_new_order_and_evaluation_is_held_out(file):
    overrides = ("data.packing=false", "data.eval_fraction=0.2", "data.hold_out=by_seed", "data.max_length=4")
    corpus = corpus_of(write_jsonl(file, [{"text": f"row {n:02}"} for n in range(20)]), *overrides)
    rows, held_out = make_sequences(corpus, None, recipe_with(*overrides, "train.batch_size=5"))
    examples = [{corpus.example_numbers[row[0]] for row in part.sequences} for part in (rows, held_out)]
    assert (len(examples[0]), len(examples[1]), examples[0] & examples[1]) == (16, 4, set())
    epochs = [list(itertools.chain(*rows.batches(0, epoch))) for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == rows.sequences


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_holds_nothing_up(file, monkeypatch, number):
    folder = corpus_of(write_jsonl(file, [{"text": f"no lock {number}"}])).folder
    shutil.rmtree(folder)
    folder.with_suffix(".lock").touch()  # As a job that was killed leaves it.

    def refuse(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert texts(corpus_of(file)) == [f"<s>no lock {number}</s>"]
