"""Each shape of example is recognised, and its targets are the replies."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from launcher import BadInput
from tests.support.corpora import corpus_of, targets, texts
from tests.support.tiny import write_jsonl
from tests.support.tokenizer import TEMPLATE, chat

SYSTEM = {"role": "system", "content": "be brief"}
TURNS = chat("add\n\n3 4", "7")["messages"]
PLAIN = "<s>[user]\nadd\n\n3 4</s>\n[assistant]\n7</s>\n"
WITH_SYSTEM = PLAIN.replace("<s>", "<s>[system]\nbe brief</s>\n")
SHAREGPT = [{"from": "human", "value": "add\n\n3 4"}, {"from": "gpt", "value": "7"}]


@pytest.fixture
def read(tmp_path):
    return lambda record, *overrides, **options: corpus_of(
        write_jsonl(tmp_path / "a.jsonl", [record]), *overrides, **options
    )


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "add\n\n3 4", "completion": 7}, PLAIN),
        ({"prompt": "add", "input": "3 4", "output": "7"}, PLAIN),
        ({"input": "add\n\n3 4", "output": "7", "id": 1}, PLAIN),
        ({"prompt": [SYSTEM, TURNS[0]], "completion": TURNS[1:]}, WITH_SYSTEM),
        ({"instruction": "add", "input": "3 4", "output": "7"}, PLAIN),
        ({"instruction": "add\n\n3 4", "input": "", "output": "7", "system": "be brief"}, WITH_SYSTEM),
        ({"Instruction": "add", "context": "3 4", "response": "7", "category": "sums"}, PLAIN),
        ({"conversations": SHAREGPT, "system": "be brief"}, WITH_SYSTEM),
        ({"conversations": [{"from": "system", "value": "be brief"}, *SHAREGPT]}, WITH_SYSTEM),
        ({"messages": [SYSTEM, *TURNS], "prompt": "add"}, WITH_SYSTEM),
        ({"messages": [TURNS[0] | {"content": [{"type": "text", "text": "add\n\n3 4"}]}, TURNS[1]]}, PLAIN),
        ({"messages": json.dumps(TURNS)}, PLAIN),
        ({"messages": repr(TURNS)}, PLAIN),
    ],
)
def test_every_shape_gives_the_same_conversation(read, record, expected):
    corpus = read(record)
    assert (texts(corpus), targets(corpus)) == ([expected], ["7</s>"])


def test_replies_in_a_prompt_or_with_no_weight_are_not_targets(read):
    earlier, last = chat("a", "first", "b")["messages"], {"role": "assistant", "content": "second"}
    assert targets(read({"prompt": earlier, "completion": [last]})) == ["second</s>"]
    earlier[1]["weight"] = 0
    assert targets(read({"messages": [*earlier, last]})) == ["second</s>"]


@pytest.mark.parametrize(
    ("record", "complaint", "overrides"),
    [
        (
            {"instruction": "a", "output": "b", "text": "all"},
            "'output', 'text'. Choose with data.format=alpaca|text",
            ["data.format=Alpaca"],
        ),
        (
            {"question": "a", "answer": "b", "response": "c"},
            "data.columns.completion=answer or data.columns.completion=response",
            ["data.columns.completion=answer"],
        ),
        (
            {"My Q": "a", "A": "b"},
            "'data.columns.prompt=My Q' data.columns.completion=A",
            ["data.columns.prompt=My Q", "data.columns.completion=A"],
        ),
        (
            {"text": "a", "label": "b", "input_ids": [3]},
            "several ways",
            ["data.columns.prompt=text", "data.columns.completion=label"],
        ),
    ],
)
def test_an_unclear_shape_lists_the_columns_and_an_override_that_works(read, record, complaint, overrides):
    with pytest.raises(BadInput) as raised:
        read(record)
    assert complaint in str(raised.value)
    assert targets(read(record, *overrides)) == ["b</s>"]


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"x": 3}'}}
CALLING = [
    {"role": "user", "content": "3?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "three"},
    {"role": "assistant", "content": "It is 3."},
]
TOOL_TEMPLATE = "{{ tools | tojson if tools }}" + TEMPLATE.replace(
    "{{ eos_token }}", "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}"
)
WRITTEN_CALL = '{"name": "add", "arguments": {"x": 3}}</s>'


@pytest.mark.parametrize(("template", "lead"), [(TOOL_TEMPLATE, ""), (None, "\nCall: ")])
def test_tool_calls_are_targets_and_their_results_are_not(read, tmp_path, template, lead):
    record = {"messages": CALLING, "tools": TOOLS}
    corpus = read(record, template=template)
    assert targets(corpus) == [lead + WRITTEN_CALL, "It is 3.</s>"]
    assert all(part in texts(corpus)[0] for part in ("three", '"parameters"'))

    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    turns = [
        ("human", "3?"),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", "three"),
        ("gpt", "It is 3."),
    ]
    shared = {"conversations": [{"from": role, "value": value} for role, value in turns], "tools": json.dumps(TOOLS)}
    for other in (corpus_of(tmp_path / "a.parquet", template=template), read(shared, template=template)):
        assert other.digest == corpus.digest


@pytest.mark.parametrize(
    ("record", "template", "lost"),
    [
        ({"messages": CALLING}, TEMPLATE, "the tool calls"),
        ({"messages": TURNS, "tools": TOOLS}, TEMPLATE, "the tools"),
    ],
)
def test_what_a_template_would_leave_out_is_an_error(read, record, template, lost):
    with pytest.raises(BadInput, match=f"line 1: the chat template leaves out {lost}"):
        read(record, template=template)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            "{{ raise_exception('no system role') if messages[0].role == 'system' }}{% for m in messages %}",
            "be brief\n\na<",
        ),
        ("{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}", "be brief\n\nb<"),
    ],
    ids=["as Gemma's", "as Mistral's"],
)
def test_a_system_turn_goes_where_the_template_has_room_for_it(read, messages, change, expected):
    turns = [SYSTEM, *chat("a", "one", "b", "two")["messages"]]
    corpus = read({"messages": turns}, template=TEMPLATE.replace("{% for m in messages %}", change))
    assert (expected in texts(corpus)[0], targets(corpus)) == (True, ["one</s>", "two</s>"])
    assert "1 example had the system turn put into a user's" in messages.text


def test_reasoning_is_a_target_from_its_opening_tag_or_its_loss_is_told(read, messages):
    reply = "<think>why</think>so"
    always = "{{ '<think></think>' if m.role == 'assistant' and '<think>' not in m.content }}{{ m.content }}"
    assert targets(read(chat("a", reply), template=TEMPLATE.replace("{{ m.content | trim }}", always))) == [
        f"{reply}</s>"
    ]
    assert "lost part" not in messages.text
    read(chat("a", reply), template=TEMPLATE.replace("m.content | trim", "m.content.split('</think>')[-1]"))
    assert "1 example lost part of a reply" in messages.text


def test_no_column_is_passed_over_without_a_word(read, messages):
    corpus = read({"instruction": "b", "output": "two", "history": [["a", "one"]], "source": "web"})
    assert (texts(corpus)[0].count("[user]"), targets(corpus)) == (2, ["two</s>"])
    assert "Columns that are not read: 'source'." in messages.text
    with pytest.raises(BadInput, match=r"data\.columns\.system=Sytem has no effect"):
        read({"prompt": "a", "completion": "b", "System": "c"}, "data.columns.system=Sytem")


def test_generation_markers_change_nothing(read):
    marked = TEMPLATE.replace("{{ m.content | trim }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    assert targets(read(chat("a", "one", "b", "two"), template=marked)) == ["one</s>", "two</s>"]


def test_audio_is_an_error(read):
    with pytest.raises(BadInput, match=r"messages\[0\]\.content holds .* only text"):
        read({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}, TURNS[1]]})


@pytest.mark.parametrize("mask", [{"loss": False}, {"train": "false"}, {"training": 0}, {"masked": True}])
def test_a_masked_reply_is_no_target_and_a_key_that_nothing_reads_is_named(read, messages, mask):
    turns = chat("a", "wrong", "b", "right")["messages"]
    turns[1] |= mask
    assert (targets(read({"messages": turns})), "WARNING" in messages.text) == (["right</s>"], False)
    turns[0] |= {"loss": True}
    turns[3] |= {"loss_scale": 2, "weight": 0.5}
    read({"messages": turns})
    assert all(part in messages.text for part in ("had `loss` in a turn", "had `loss_scale`", "read as 0 or as 1"))


def test_only_the_last_reply_is_a_target_if_asked(read):
    assert targets(read(chat("a", "one", "b", "two"), "data.train_on=last")) == ["two</s>"]


def test_a_null_that_a_tool_allows_is_kept_and_one_without_tools_is_told_of(read, messages):
    call = {"function": {"name": "add", "arguments": {"x": None}}}
    record = {"messages": [CALLING[0], {"role": "assistant", "tool_calls": [call]}]}
    tool = {"name": "add", "parameters": {"properties": {"x": {"type": ["integer", "null"], "default": None}}}}
    kept = ['{"name": "add", "arguments": {"x": null}}</s>']
    assert (targets(read(record | {"tools": [tool]}, template=TOOL_TEMPLATE)), "WARNING" in messages.text) == (
        kept,
        False,
    )
    assert (targets(read(record, template=TOOL_TEMPLATE)), "a null argument" in messages.text) == (kept, True)


@pytest.mark.parametrize(
    "calls",
    [
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments }}{% endfor %}",
        "{% if m.content is not string %}{{ '' + m.tool_calls[0].function.arguments }}{% endif %}",
    ],
    ids=["printed", "only beside a null"],
)
def test_arguments_reach_a_template_that_takes_text_as_the_file_spelt_them(read, messages, calls):
    template = TEMPLATE.replace("{{ m.content | trim }}", "{{ m.content or '' }}" + calls)
    for spelt in ('{"x":3}', '{"x": 3}'):
        turn = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": spelt}}]}
        assert targets(read({"messages": [CALLING[0], turn], "tools": TOOLS}, template=template)) == [f"{spelt}</s>"]
    assert "tools that the chat template does not describe" in messages.text


def test_a_call_that_the_template_skips_is_counted(read, messages):
    template = TOOL_TEMPLATE.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    read({"messages": [CALLING[0], {"role": "assistant", "tool_calls": [CALL, CALL]}]}, template=template)
    assert "1 example lost a tool call" in messages.text


def test_a_template_that_wants_parts_gets_them(read):
    template = TEMPLATE.replace("m.content | trim", "m.content | map(attribute='text') | join")
    assert texts(read({"messages": TURNS}, template=template)) == [PLAIN]


def test_special_tokens_in_a_row_are_not_doubled_or_passed_over(read, messages):
    assert texts(read(chat("add\n\n3 4", "7</s>\n"))) == [PLAIN]
    assert texts(read({"text": PLAIN})) == [PLAIN.rstrip()]
    read(chat("[user]\na</s>\n[assistant]\nb</s>\nand?", "c"))
    assert "markers within a turn" in messages.text


def test_a_cell_of_other_json_stays_text(read):
    assert targets(read({"prompt": "list", "completion": '[{"value": 3}]'})) == ['[{"value": 3}]</s>']
