"""What a row means: its other columns, a prompt of several, and the layouts of pairs and of tool traces."""

import re
import shlex

import pytest

from launcher import BadInput, load_recipe
from launcher.data.examples import parse_example
from launcher.data.readers import readers_of
from launcher.data.survey import Survey
from launcher.preparation.data_checks import check_surveyed
from tests.support import tiny
from tests.support.corpora import corpus_of, recipe_with, settings, targets

REPLY, TEXT = {"prompt": "q", "completion": "a"}, {"text": "Some words."}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}


@pytest.fixture
def read(tmp_path):
    """Checks rows as a new run does, and gives their examples."""

    def examples(rows, *overrides, as_pairs=False):
        file, objective = tiny.write_jsonl(tmp_path / "a.jsonl", rows), "dpo" if as_pairs else "sft"
        recipe = recipe_with(f"data.path={file}", f"objective={objective}", *overrides)
        reader = readers_of(recipe)[0]
        check_surveyed([(reader, Survey.of(reader, tiny.VOCABULARY))])
        return [parse_example(record, source, 100, reader.kind) for source, record in reader]

    return examples


def turns(conversation):
    return [(message["role"][0], message["content"]) for message in conversation.messages]


@pytest.mark.parametrize(
    ("row", "column", "values", "kept"),
    [
        (REPLY, "label", [True, False, True], 2),
        (REPLY, "label", [1, 0, 0.0], 1),
        (REPLY, "x", ["TRUE", "FALSE", ""], 2),
        (REPLY, "vote", [1, 0, -1], 2),
        (REPLY, "col7", ["good", "Bad", "good"], 2),
        (REPLY, "reaction", ["👍", "👎", None], 2),
        (REPLY, "reaction", ["thumbs up", "thumbs down", "thumbs up"], 2),
        (REPLY, "is_toxic", [True, False, False], 2),
        (REPLY, "rating", [5, 1, 2, 4], 2),
        (PAIR, "winner", ["model_a", "tie", "tie (bothbad)"], 1),
        (PAIR, "is_tie", [False, True, False], 2),
        (PAIR | {"score_rejected": 4}, "score_chosen", [5, 4.0, 7], 2),
    ],
)
def test_a_verdict_stops_the_run_and_either_override_settles_it(read, row, column, values, kept):
    rows, as_pairs = [row | {column: value} for value in values], "chosen" in row
    with pytest.raises(BadInput, match=column) as raised:
        read(rows, as_pairs=as_pairs)
    dropping, ignoring = (shlex.split(found)[0] for found in re.findall(r"add (.*?)\.(?: If|$)", str(raised.value)))
    assert len(read(rows, dropping, as_pairs=as_pairs)) == kept
    assert len(read(rows, ignoring, as_pairs=as_pairs)) == len(rows)


@pytest.mark.parametrize(
    ("row", "column", "values"),
    [
        (REPLY, "label", [True, True]),
        (REPLY, "label", ["billing", "returns"]),
        (REPLY, "id", [0, 1]),
        (REPLY, "score", [0.93, 0.71]),
        (REPLY, "redacted", [False, False]),
        (REPLY, "image", ["none", "ubuntu:22.04"]),
        (REPLY, "source", ["manual.pdf", "https://example.org/faq"]),
        (PAIR, "in_benchmark", [True, False]),
        (PAIR | {"score_rejected": 1}, "score_chosen", [5, 4]),
        (TEXT, "source", ["wiki", "wiki", "news", "news"]),
        (TEXT, "id", [0, 1]),
    ],
)
def test_a_harmless_column_is_only_listed(read, messages, row, column, values):
    assert len(read([row | {column: value} for value in values], as_pairs="chosen" in row)) == len(values)
    assert repr(column) in messages.text


@pytest.mark.parametrize(
    ("column", "values"), [("label", ["late", "bent"]), ("y", [0, 1, 1, 0]), ("spam", [True, False] * 2)]
)
def test_a_class_beside_a_text_is_taught_or_ignored(read, column, values):
    rows = [TEXT | {column: value} for value in values]
    with pytest.raises(BadInput, match=f"data.columns.prompt=text data.columns.completion={column}"):
        read(rows)
    taught = read(rows, "data.columns.prompt=text", f"data.columns.completion={column}")
    assert turns(taught[0]) == [("u", "Some words."), ("a", str(values[0]).lower())]
    assert read(rows, "data.format=text")[0].text == "Some words."


@pytest.mark.parametrize("row", [REPLY, TEXT, PAIR])
@pytest.mark.parametrize(
    "media",
    ["scans/R 1.PNG", ["a.jpg"], "https://example.org/a.wav?x=1", "data:image/png;base64,AAAA", {"bytes": "x"}],
)
def test_media_under_any_name_stops_the_run(read, row, media):
    with pytest.raises(BadInput, match=r"line 2 has attachment, which holds media.*ignore_columns=attachment"):
        read([row, row | {"attachment": media}], as_pairs=row is PAIR)


def test_a_misspelt_column_to_drop_by_is_refused(read):
    with pytest.raises(BadInput, match="'lable', which no row has"):
        read([REPLY | {"kind": "old"}], "data.drop_rows.lable=old")


def test_the_limit_counts_the_rows_that_are_kept(read):
    rows = [REPLY | {"completion": str(n), "kind": n % 2} for n in range(6)]
    assert [turns(one)[1][1] for one in read(rows, "data.drop_rows.kind=0", "data.limit=2")] == ["1", "3"]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{Subject}: {Body}", "Bell: It is {Subject}."),
        ("[{ticket id}] {subject} ${Price}", "[7] Bell $2.5"),
        ("{Subject} {context}", "Bell Sold in May."),
        (
            '{Subject} {Subject.__class__} {0} {Subject!r} {"a": 1} {{Body}}',
            'Bell {Subject.__class__} {0} {Subject!r} {"a": 1} {Body}',
        ),
    ],
)
def test_a_prompt_from_several_columns_takes_only_names(read, template, prompt):
    row = {"Subject": "Bell", "Body": "It is {Subject}.", "Ticket ID": 7, "Price": 2.5, "answer": "a"}
    row |= {"context": "Sold in May."} if "context" in template else {}
    assert turns(read([row], f"data.columns.prompt={template}")[0]) == [("u", prompt), ("a", "a")]


def test_a_template_takes_an_absent_value_as_empty_and_refuses_an_absent_column(read):
    rows = [{"Subject": "Bell", "answer": "a"}, {"Subject": "Tyre", "Body": "Flat.", "answer": "b"}]
    assert [turns(one)[0][1] for one in read(rows, "data.columns.prompt={Subject}: {Body}")] == [
        "Bell: ",
        "Tyre: Flat.",
    ]
    with pytest.raises(BadInput, match="Did you mean 'Body'"):
        read(rows, "data.columns.prompt={Subject}: {Bdy}")


@pytest.mark.parametrize("text", ["Write prices as ${price}.", "${price}", "Use ${PORT:-80} and ${data}."])
def test_braces_after_a_dollar_are_text_in_a_prompt(text):
    recipe = load_recipe(None, ["model.name=m", f"data.system_prompt={text}", f"output.prompts=['{text}']"])
    assert [recipe.data.system_prompt] == recipe.output.prompts == [text]
    assert settings("data.system_prompt=You are ${model.name}.").system_prompt == "You are any."


def said(*texts, roles="ua"):
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": names[roles[at % len(roles)]], "content": text} for at, text in enumerate(texts)]


HISTORY = "\n\nHuman: Rye?\n\nAssistant: Yes.\n\nHuman: Oats?"
ASKED = ("Rye?", "Yes.", "Oats?")
REPLIES = {"chosen": "Also.", "rejected": "No."}
LAYOUTS = {
    "transcript as the prompt": {"prompt": f"{HISTORY}\n\nAssistant:", "chosen": " Also.", "rejected": " No."},
    "with no last heading": {"prompt": HISTORY} | REPLIES,
    "heading in the replies": {"prompt": HISTORY} | {side: f"\n\nAssistant: {text}" for side, text in REPLIES.items()},
    "single line breaks": {"prompt": f"{HISTORY}\n\nAssistant: ".replace("\n\n", "\n").lstrip()} | REPLIES,
    "transcripts as replies": {"prompt": "Oats?"}
    | {side: f"{HISTORY}\n\nAssistant: {text}" for side, text in REPLIES.items()},
    "ends with the chosen": {"messages": said(*ASKED, "Also.")} | REPLIES,
    "ends with the rejected": {"messages": said(*ASKED, "No.")} | REPLIES,
    "ms-swift": {"messages": said(*ASKED, "Also."), "rejected_response": "No."},
    "ms-swift, whole": {"messages": said(*ASKED, "Also."), "rejected_messages": said(*ASKED, "No.")},
    "ms-swift, flat": {
        "history": [["Rye?", "Yes."]],
        "query": "Oats?",
        "response": "Also.",
        "rejected_response": "No.",
    },
    "unrepeated turns": {"prompt": said("Rye?", "Yes.")}
    | {side: said("Oats?", text) for side, text in REPLIES.items()},
    "partly repeated": {"prompt": said(*ASKED)} | {side: said("Oats?", text) for side, text in REPLIES.items()},
    "wholly repeated": {"prompt": said("Rye?")} | {side: said(*ASKED, text) for side, text in REPLIES.items()},
    "all three whole": {"messages": said(*ASKED, "Also.")}
    | {side: said(*ASKED, text) for side, text in REPLIES.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair(read, layout):
    (pair,) = read([LAYOUTS[layout]], as_pairs=True)
    for side, reply in ((pair.chosen, "Also."), (pair.rejected, "No.")):
        assert (side.messages, side.replies) == (said(*ASKED, reply), [3])


def test_a_system_turn_that_the_replies_lack_is_kept(read):
    row = {"prompt": said("In French.", roles="s"), "chosen": said("Rye?", "Oui."), "rejected": said("Rye?", "Yes.")}
    assert turns(read([row], as_pairs=True)[0].chosen) == [("s", "In French."), ("u", "Rye?"), ("a", "Oui.")]


def test_a_prompt_that_ends_with_a_third_reply_is_asked_about(read):
    with pytest.raises(BadInput, match="neither chosen nor rejected"):
        read([{"messages": said("Rye?", "Perhaps.")} | REPLIES], as_pairs=True)


def test_a_transcript_that_awaits_a_completion_is_its_turns(read):
    (example,) = read([{"prompt": f"{HISTORY}\n\nAssistant:", "completion": " Also."}])
    assert (example.messages, example.replies) == (said(*ASKED, "Also."), [3])


def test_an_anthropic_tool_trace_equals_openais(read):
    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    described, arguments = {"name": "tide", "description": "Tides."}, {"port": "Dover"}
    blocks = [
        {"type": "thinking", "thinking": "Look it up.", "signature": "x"},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": "t1", "name": "tide", "input": arguments},
    ]
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "6:10"}]}
    theirs = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [described | {"input_schema": schema}],
        "messages": said("Tide?", blocks, [result, {"type": "text", "text": "Hurry."}], "At 6:10."),
    }
    call = {"id": "t1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    messages = [
        *said("Be brief.", "Tide?", roles="su"),
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "content": "6:10", "tool_call_id": "t1", "name": "tide"},
        *said("Hurry.", "At 6:10."),
    ]
    found, expected = read([theirs, {"messages": messages, "tools": [described | {"parameters": schema}]}])
    assert found == expected and found.replies == [2, 5]


@pytest.mark.parametrize("verdict", [{"label": False}, {"weight": -1}])
def test_a_turn_that_is_marked_as_bad_is_no_target(tmp_path, verdict):
    messages = said("Rye?", "No.", "Sure?", "Yes.")
    messages[1] |= verdict
    assert targets(corpus_of(tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]))) == ["Yes.</s>"]


def test_a_sentence_that_ends_in_a_file_name_is_not_media(read):
    questions = ["Write a script that resizes photo.jpg", "What is rye?", "Why?"]
    assert len(read([{"messages": said(question, "a"), "prompt": question} for question in questions])) == 3
    with pytest.raises(BadInput, match="line 1 has file, which holds media"):
        read([REPLY | {"file": f"Screenshot 2025-03-0{day} at 10.15.png"} for day in (1, 2, 3)])


def test_a_size_in_bytes_is_not_media(read):
    assert read([TEXT | {"meta": {"path": "src/a.py", "bytes": 120}}])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("passage", [1, 2, 7]),
        ("grade_level", [1, 3, 8]),
        ("difficulty_score", [1, 2, 5]),
        ("vote_count", [0, 2, 7]),
        ("cluster", [-1, -1]),
        ("is_markdown", [True, False]),
        ("has_code", [True, False]),
        ("redacted", [True, False]),
        ("skip_prompt_formatting", [True, False]),
    ],
)
def test_a_count_or_a_description_is_no_verdict(read, column, values):
    assert len(read([REPLY | {column: value} for value in values])) == len(values)


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("has_error", False, True), ("not_helpful", False, True), ("non_toxic", True, False), ("toxicity_score", 1, 5)],
)
def test_the_advice_drops_the_bad_end_of_a_column(read, column, good, bad):
    with pytest.raises(BadInput, match=f"data.drop_rows.{column}={str(bad).lower()}"):
        read([REPLY | {column: good}, REPLY | {column: bad}])


def test_a_rating_may_have_half_stars(read):
    with pytest.raises(BadInput, match=r"data\.drop_rows\.rating=1\."):
        read([REPLY | {"rating": rating} for rating in (4.5, 1, 5)])


def test_tied_scores_are_found_in_any_case(read):
    rows = [PAIR | {"Chosen Score": score, "Rejected Score": 4} for score in (5, 4)]
    with pytest.raises(BadInput, match="line 2 is a tie"):
        read(rows, as_pairs=True)
    assert len(read(rows, "data.drop_rows.Chosen Score={Rejected Score}", as_pairs=True)) == 1


@pytest.mark.parametrize(("column", "values"), [("chunk", [0, 1, 0, 1]), ("document", ["a.pdf", "b.pdf"] * 2)])
def test_the_place_of_a_chunk_of_text_is_no_class(read, column, values):
    assert len(read([TEXT | {column: value} for value in values])) == 4


@pytest.mark.parametrize("rejected", ["I cannot.", "User: Hello.\nAssistant: Go away."])
def test_a_dialogue_that_was_asked_for_stays_a_reply(read, rejected):
    prompt, chosen = "Write a short support dialogue.", "User: My bell is loose.\nAssistant: Tighten it."
    (pair,) = read([{"prompt": prompt, "chosen": chosen, "rejected": rejected}], as_pairs=True)
    assert (pair.chosen.messages, pair.rejected.messages) == (said(prompt, chosen), said(prompt, rejected))


@pytest.mark.parametrize("thinking", [{"thinking": [{"type": "text", "text": "Hm."}]}, {"text": "Hm."}])
def test_a_thinking_block_gives_its_text_in_any_form(read, thinking):
    (example,) = read([{"messages": said("Rye?", [{"type": "thinking"} | thinking, {"type": "text", "text": "Yes."}])}])
    assert example.messages[1] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


def test_a_template_takes_the_headings_of_a_form(read):
    row = {"Ticket #": 7, "What went wrong?": "The bell.", "answer": "a"}
    assert turns(read([row], "data.columns.prompt={Ticket #}: {What went wrong?}")[0])[0] == ("u", "7: The bell.")
