"""Named chat templates, and a default system prompt in training and in what is served."""

import shlex

import pytest

from launcher import BadInput
from launcher.results.exporting.serving import Serving
from tests.support import tiny
from tests.support.in_process import prepare
from tests.support.tokenizer import TEMPLATE, chat

CHATML_TOKENS = 'model.special_tokens.additional_special_tokens=["<|im_start|>","<|im_end|>"]'
SYSTEM = 'Be "brief", {{ 7*7 }} {% endif %} \\n it\'s\né'
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn.') }}{% endif %}" + TEMPLATE
IN_PARTS = TEMPLATE.replace("m.content | trim", "m.content[0].text.strip()")


def encoded(model, folder, rows, *overrides):
    """Gives the job, the first row's text, and its stretches of targets."""
    job = prepare(model, tiny.write_jsonl(folder / "chats.jsonl", rows), f"output.dir={folder / 'run'}", *overrides)
    tokenizer, (ids, labels) = job.spec.tokenizer(None), job.corpus.document(0).T.tolist()
    marked = "".join("\0" if label == -100 else tokenizer.decode([label]) for label in labels)
    return job, tokenizer.decode(ids), list(filter(None, marked.split("\0")))


def test_chatml_writes_tools_calls_results_and_reasoning(chat_model, tmp_path):
    calls = [{"function": {"name": "add", "arguments": arguments}} for arguments in ({"a": 1}, '{"a": 2}')]
    turns = [
        {"role": "system", "content": "Count."},
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "reasoning_content": "Add them.", "tool_calls": calls},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
        {"role": "assistant", "content": "Three."},
    ]
    rows = [{"messages": turns, "tools": [{"name": "add"}]}]
    job, text, targets = encoded(chat_model, tmp_path, rows, "data.chat_template=chatml", CHATML_TOKENS)
    written = [f'<tool_call>\n{{"name": "add", "arguments": {{"a": {n}}}}}\n</tool_call>' for n in (1, 2)]
    assert targets == [f"<think>\nAdd them.\n</think>\n\n{written[0]}\n{written[1]}<|im_end|>", "Three.<|im_end|>"]
    assert (
        text.startswith("<|im_start|>system\nCount.\n\n")
        and '\n{"type": "function", "function": {"name": "add"}}\n' in text
    )
    results = "<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    assert text.endswith(f"\n<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\nThree.<|im_end|>\n")
    serving = Serving.of(job.spec, job.recipe.data, True)
    assert serving.tokenizer.convert_ids_to_tokens(serving.added_stops) == ["<|im_end|>"]
    assert job.spec.trains_embeddings


@pytest.mark.parametrize(("name", "ending"), [("chatml", "<|im_end|>"), ("llama3", "<|eot_id|>")])
def test_without_a_templates_tokens_a_reply_still_stops_and_the_advice_adds_them(
    chat_model, tmp_path, messages, name, ending
):
    rows, template = [chat("Hi", "Hello")], f"data.chat_template={name}"
    assert encoded(chat_model, tmp_path, rows, template)[2] == ["Hello</s>"]
    (advice,) = shlex.split(messages.text.partition("embeddings too: ")[2].splitlines()[0])
    assert encoded(chat_model, tmp_path, rows, template, advice, "output.dir=auto")[2] == [f"Hello{ending}"]


def test_a_misspelt_template_is_guessed(chat_model, tmp_path):
    with pytest.raises(BadInput, match=r"Did you mean chatml\?"):
        encoded(chat_model, tmp_path, [chat("Hi", "Hello")], "data.chat_template=chat-ml")


@pytest.mark.parametrize("template", [TEMPLATE, NO_SYSTEM, IN_PARTS], ids=["plain", "no system turn", "in parts"])
def test_the_system_prompt_is_trained_with_and_the_saved_template_adds_it(chat_model, tmp_path, template):
    rows = [chat("Hi", "Hello"), {"system": "Mine.", **chat("a", "b")}]
    overrides = f"data.system_prompt={SYSTEM}", f"data.chat_template={template}"
    job, text, targets = encoded(chat_model, tmp_path, rows, *overrides)
    assert SYSTEM in text and targets == ["Hello</s>"]
    tokenizer = Serving.of(job.spec, job.recipe.data, True).tokenizer
    assert "brief" not in tokenizer.decode(job.corpus.document(1)[:, 0])
    turns = rows[0]["messages"]
    if template == IN_PARTS:
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    assert tokenizer.apply_chat_template(turns, tokenize=False) == text
