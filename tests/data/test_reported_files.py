"""Files that were once misread, each with its recipe, as `shardfit data` shows them with a published tokenizer."""

import json
import random
import re
import signal
import tracemalloc

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer
from typer.testing import CliRunner

from launcher.cli.main import app
from launcher.data import windows
from launcher.data.chat import template
from tests.support.resuming import FIXTURES

pytestmark = pytest.mark.slow  # They need the Hub.

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALL = '{"name": "tide", "arguments": {"port": "Dover"}}'
GREETINGS = ["Hello<|im_end|>", "See you<|im_end|>"]
REASONED = "<think>\n30 and 21.\n</think>\n\n51.<|im_end|>"
UNPADDED = [f"{CALL}<|im_end|>", '{"name": "define", "arguments": {"word": "neap"}}<|im_end|>']


@pytest.fixture(scope="module")
def tokenizer():
    try:
        hf_hub_download(MODEL, "config.json")
    except OSError:
        pytest.skip("needs the hub")
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def shown(tokenizer, monkeypatch, messages):
    """The exit code, what was printed, and what the user was told."""

    def run(case, *overrides):
        monkeypatch.chdir(FIXTURES / "faults" / case)
        result = CliRunner().invoke(app, ["data", "recipe.yaml", *overrides], catch_exceptions=False)
        return result.exit_code, result.stdout, result.stderr + messages.text

    return run


@pytest.mark.parametrize(
    ("case", "expected", "warning"),
    [
        ("masked-turn-is-trained", ["42.<|im_end|>"] * 3, None),
        (
            "tool-result-is-a-target",
            [f"<|call|>{CALL}<|result|>", "I will look it up.<|im_end|>", "At 14:05.<|im_end|>"],
            None,
        ),
        (
            "no-stop-after-tool-call",
            [
                f"<call>{CALL}</call><|result|>",
                "At 14:05.<|user|>",
                "Any time.<|im_end|>",
                f"<call>{CALL}</call><|result|>",
            ],
            None,
        ),
        ("template-applied-twice", ["Hello.<|im_end|>"], "already rendered"),
        ("arguments-as-text-refused", ['tide {"port": "Dover"}<|im_end|>', "At 14:05.<|im_end|>"], None),
        ("valid-tool-chat-refused", [f"{CALL}<|im_end|>", "At 14:05.<|im_end|>"], "the reasoning in `thinking`"),
        ("stop-token-behind-a-wrapper", ["White.<|close|><|im_end|>", "Black.<|close|><|im_end|>"], None),
        ("reasoning-field-lost", ["51.<|im_end|>"], "the reasoning in `reasoning_content`"),
        ("reasoning-opener-not-a-target", [REASONED] * 2, None),
        ("padded-nulls-in-json", UNPADDED, "as Arrow adds them"),
        ("padded-nulls-in-json data.path=chats.parquet", UNPADDED, None),
        ("turns-in-a-table-cell", ["White.<|im_end|>"], None),
        ("examples-read-as-one-text", GREETINGS, None),
        ("examples-read-as-one-text data.path=lines.jsonl.txt", GREETINGS, None),
        ("ordinary-json-refused", GREETINGS, None),
        ("ordinary-json-refused data.path=wrapped.json", GREETINGS[:1], None),
        ("ordinary-json-refused data.path=nan.jsonl", GREETINGS[:1], None),
        ("ordinary-json-refused data.path=float.jsonl", ["0.5<|im_end|>"], None),
        (
            "tsv-quotes-merge-rows",
            ['"To be or not to be<|im_end|>', 'that is the question"<|im_end|>', GREETINGS[0]],
            "one row",
        ),
        ("tsv-quotes-merge-rows data.path=quotes.tsv", ["Bonjour<|im_end|>", "Salut<|im_end|>"], "one row"),
        ("missing-question-is-trained", ["cat<|im_end|>", "dog<|im_end|>"], "no instruction on line 2, 3"),
    ],
    ids=lambda value: value if isinstance(value, str) and "-" in value else "",
)
def test_the_targets_and_what_is_said(shown, case, expected, warning):
    code, printed, said = shown(*case.split())
    assert (code, re.findall("⟦(.*?)⟧", printed, re.DOTALL)) == (0, expected), said
    assert warning in said if warning else "WARNING" not in said


def test_a_rendered_prompt_and_a_cell_of_turns_are_written_once(shown):
    assert "targets\n<|im_start|>user\nHi?<|im_end|>\n<|im_start|>assistant\n⟦" in shown("template-applied-twice")[1]
    assert "<|im_start|>user\nWhat colour is snow?<|im_end|>" in shown("turns-in-a-table-cell")[1]


def test_json_with_arrows_nulls_gives_parquets_tokens(shown):
    from_json, from_parquet = (
        shown("padded-nulls-in-json", f"data.path=chats.{kind}", "--json") for kind in ("jsonl", "parquet")
    )
    assert from_json[1] == from_parquet[1] != ""


@pytest.mark.parametrize("folder", ["data", "mixed"])
def test_a_test_file_is_not_trained_on(shown, folder):
    code, printed, said = shown("test-split-is-trained", f"data.path={folder}")
    assert (code, "test.jsonl" in printed, "not being of data.split=train" in said) == (0, False, True)


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        ("data-row-taken-for-header", "Its columns are 'title', 'body', 'type'"),
        ("control-bytes-in-error", r"a\x1b]0;T\x07\x1b[2J"),
        ("template-never-ends", "loop.jinja takes over 1 s"),
    ],
)
def test_what_is_refused(shown, monkeypatch, case, complaint):
    monkeypatch.setattr(template, "_SECONDS", 1)
    code, _, said = shown(case)
    assert (code, complaint in said, "\x1b" in said) == (2, True, False), said
    assert signal.getitimer(signal.ITIMER_PROF) == (0, 0)


def test_a_long_text_has_the_tokens_of_the_whole_and_is_tokenized_a_window_at_a_time(tokenizer, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 5000)
    pieces = ["the", " ", "device", "\n\n", "é", "日本語", "🙂", "<|im_end|>", "1234567" * 900, " " * 5000, "a" * 7001]
    text = "".join(random.Random(0).choices(pieces, [400] * 8 + [1] * 3, k=20_000))
    lengths, call = [], type(tokenizer).__call__
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, part, **more: (lengths.append(len(part)), call(self, part, **more))[1]
    )
    ids, offsets = windows.tokenize_in_windows(tokenizer, text)
    assert (ids.tolist(), list(map(tuple, offsets.tolist()))) == (whole["input_ids"], whole["offset_mapping"])
    assert max(lengths) < 15_000 < len(text) // 8


def test_one_long_example_takes_a_few_bytes_for_each_character(shown, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 2**14)
    text = "every rank loads its weights\n" * 70_000
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": text}))
    shown("turns-in-a-table-cell")  # So that imports are not counted.
    tracemalloc.start()
    try:
        assert shown("turns-in-a-table-cell", f"data.path={tmp_path / 'long.jsonl'}", "--rows=0")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 25 * len(text)
    finally:
        tracemalloc.stop()
