"""The metric `tool_call`."""

import importlib.util
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from launcher.results.generation.decoding import EncodedPrompt, Reply
from launcher.results.generation.response_parsing import reply_from
from launcher.results.judging.metrics import load_metrics
from launcher.results.judging.questions import Question
from tests.support.cases import WHOLE_MATRIX
from tests.support.tokenizer import make_tokenizer

ARGUMENTS = {"from": "Oslo, a=(1", "days": 3, "code": "7", "options": {"a": [True, None, "x"]}}
TYPES = {"from": "string", "days": "integer", "code": "string", "options": "object"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind, "description": ""} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "plan", "description": "Plan.", "parameters": PARAMETERS}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
F = ("f", {"a": 1})


def answer(*calls):
    listed = [
        {"id": f"abcdefgh{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return (
        {"role": "assistant", "content": "", "tool_calls": listed} if calls else {"role": "assistant", "content": "No."}
    )


def score(raw, expected, message=None):
    (metric,) = load_metrics(["tool_call"])
    return metric.score([Question("Q", expected, {}, "here")], [Reply("", [], False, raw, message)])[0]


@pytest.mark.parametrize(
    "raw",
    [
        f"I will look.\n{CALL}",
        f"<think>{CALL.replace('1', '2')}</think>{CALL}",
        '<tool_call>{"arguments": "{\\"a\\": 1.0}", "name": "f"}</tool_call>',
        "<tool_call>{'name': 'f', 'arguments': {'a': 1, 'b': None}}</tool_call>",
        '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}',
        '```json\n{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}\n```',
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]',
        '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}',
        '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "f", "parameters": {"a": 1}}]<|END_ACTION|>',
        '<function=f>{"a": 1}</function>',
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.f "
        '<|constrain|>json<|message|>{"a":1}',
        '<\uff5ctool▁call▁begin\uff5c>function<\uff5ctool▁sep\uff5c>f\n```json\n{"a": 1}\n```',
        '<\uff5ctool▁call▁begin\uff5c>f<\uff5ctool▁sep\uff5c>{"a": 1}<\uff5ctool▁call▁end\uff5c>',
        '<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>',
        "<start_function_call>call:f{a:1}<end_function_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        '<minimax:tool_call>\n<invoke name="f">\n<parameter name="a">1</parameter>\n</invoke>\n</minimax:tool_call>',
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        "[f(a=1)]",
        "<|python_tag|>f.call(a=1)",
    ],
)
def test_each_format_is_read(raw):
    assert score(raw, answer(F)) == 1
    assert score("[f(a=1)]", {"role": "assistant", "content": raw}) == 1
    for other in ([("f", {"a": 2})], [("f", {"a": True})], [("g", {"a": 1})], [("f", {})], [F, F], []):
        assert score(raw, answer(*other)) == 0, other


def test_calls_may_come_in_any_order_but_none_may_be_broken():
    both = '<tool_call>{"name": "g"}</tool_call>' + CALL
    assert score(both, answer(F, ("g", {}))) == 1
    assert score(both, answer(F)) == 0
    assert score(CALL + CALL[:30], answer(F)) == 0
    assert score(CALL, answer(("f", {"a": "1"}))) == 0


@pytest.mark.parametrize(
    ("raw", "value"),
    [
        ("I cannot do that.", 1),
        ('{"name": "Ann", "age": 3}', 1),
        ("[Read this](link), and call f(a=1).", 1),
        ("<tool_call>oops", 0),
        ('{"name": "f", "parameters": {"a"', 0),
        ("<think>Perhaps", 0),
        ("", 0),
    ],
)
def test_a_row_without_a_call_wants_a_reply_without_one(raw, value):
    assert score(raw, answer()) == value


def test_expected_calls_may_be_a_column_of_json(ask):
    (question,) = ask([{"prompt": "Q", "tools": TOOLS, "answers": [{"name": "f", "arguments": {"a": 1}}]}])
    assert question.prompt.tools == TOOLS
    assert score(CALL, question.expected) == 1


def test_the_calls_of_every_published_template_in_trl_are_read():
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs trl")
    question = [{"role": "user", "content": "Hi"}]
    expected = answer(("plan", ARGUMENTS))
    # One template of each family. The whole matrix has them all.
    families = ["qwen3", "qwen3_coder", "glm4moe", "gptoss", "gemma4", "lfm2_v2", "llama3_1", "olmo3_instruct"]
    files = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    read = 0
    for file in files if WHOLE_MATRIX else [file for file in files if file.stem in families]:
        options = {"tools": TOOLS, "chat_template": file.read_text(), "bos_token": "<s>", "eos_token": "</s>"}
        try:
            prompt = render_jinja_template([question], add_generation_prompt=True, **options)[0][0]
            whole = render_jinja_template([[*question, expected]], **options)[0][0]
        except Exception:
            continue  # Some templates take no tools.
        shared = next((at for at, (one, other) in enumerate(zip(prompt, whole, strict=False)) if one != other), None)
        raw = whole[len(prompt) if shared is None else whole.rfind("<", 0, shared + 1) :]
        if "Oslo" in raw:
            assert score(raw, expected) == 1, (file.name, raw)
            assert score(raw, answer(("plan", ARGUMENTS | {"days": 4}))) == 0, file.name
            read += 1
    assert read >= 5


def test_a_tokenizers_response_template_reads_a_format_of_its_own():
    tokenizer = make_tokenizer()
    prompt = EncodedPrompt(tokenizer("[assistant]\n((")["input_ids"], tools=TOOLS)

    def parsed(text):
        return reply_from(tokenizer, prompt, tokenizer(f"{text}</s>")["input_ids"][1:], is_cut=False).message

    text = 'Rome))Paris@f {"a": 1}@@'
    assert parsed(text) is None
    calls = {"open_pattern": r"@(?P<name>\w+) ", "close": "@@", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))", "content": "text"}, "tool_calls": calls}
    tokenizer.response_template = {"start_anchor": "[assistant]\n", "fields": fields | {"content": {"content": "text"}}}
    message = parsed(text)
    assert (message["thinking"], message["content"]) == ("Rome", "Paris")
    assert (score(text, answer(F), message), score(text, answer(), message), score(text, answer(F))) == (1, 0, 0)
    assert parsed("))@f {broken@@") is None
