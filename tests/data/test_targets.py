"""One rule: targets run from the end of the generation prompt to a stop token, less any text of another role.

Each generated template is written twice from the same habits: in Jinja, and in Python as the model's own utterances.
"""

import itertools
import json
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.data.chat.encoder import ChatEncoder
from launcher.data.chat.template import ChatTemplate
from launcher.data.examples import parse_example
from launcher.data.readers.record import Record
from launcher.recipe.schema import Source
from tests.support import corpora
from tests.support.tokenizer import make_tokenizer

CONTROLS = [
    "<|user|>",
    "<|model|>",
    "<|result|>",
    "<|system|>",
    "<|end|>",
    "<|open|>",
    "<|close|>",
    "<|done|>",
    "<|call|>",
    "<|last|>",
]
TOKENIZER = make_tokenizer()
TOKENIZER.add_tokens(CONTROLS, special_tokens=True)
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "user")]
DATA, SOURCE = corpora.settings(), Source(path="/any", format="auto")


@dataclass(frozen=True)
class Habits:
    closes_turns: bool
    # Whether the conversation's last reply is closed by another token, and the model stops only at that one.
    ends_otherwise: bool
    wraps_replies: bool
    opens_in_prompt: bool
    results_within_turn: bool
    arguments_as_text: bool
    calls_by_id: bool
    ids_after_results: bool
    reasoning: str
    checks_calls: bool

    @property
    def template(self):
        closer = "'<|end|>\\n'" if self.closes_turns else "''"
        last = f"('<|last|>' if loop.last and not m.tool_calls else {closer})" if self.ends_otherwise else closer
        shown = {"never": "false", "always": "true", "latest": "loop.index0 > ns.asked"}[self.reasoning]
        name = "c.id" if self.calls_by_id else "c.function.name"
        arguments = "c.function.arguments" if self.arguments_as_text else "(c.function.arguments | tojson)"
        after = "' #' + r.tool_call_id" if self.ids_after_results else "''"
        result = f"{{{{ '<|result|>' + r.content + {after} + '<|done|>' }}}}"
        within = f"{{% for r in messages if r.tool_call_id == c.id %}}{result}{{% endfor %}}"
        check = "{{ raise_exception('unknown tool') if c.function.name not in tools | map(attribute='function.name') }}"
        follows = "messages[loop.index0 - 1].tool_calls or messages[loop.index0 - 1].role == 'tool'"
        return (
            "{% set ns = namespace(asked=0) %}{% for m in messages %}"
            "{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"
            "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ '<|model|>\\n' }}"
            + ("{{ '<|open|>' }}" if self.wraps_replies else "")
            + f"{{% if m.reasoning_content and {shown} %}}<think>{{{{ m.reasoning_content }}}}</think>{{% endif %}}"
            + ("" if self.results_within_turn else "{{ m.content }}")
            + "{% for c in m.tool_calls or [] %}"
            + (check if self.checks_calls else "")
            + f"{{{{ '<|call|>' + {name} + ' ' + {arguments} }}}}"
            + (within if self.results_within_turn else "")
            + "{% endfor %}"
            + ("{{ m.content }}" if self.results_within_turn else "")
            + ("{{ '<|close|>' }}" if self.wraps_replies else "")
            + f"{{{{ {last} }}}}{{% elif m.role == 'tool' %}}{{{{ raise_exception('no call') if not ({follows}) }}}}"
            + ("" if self.results_within_turn else f"{{% set r = m %}}{result}")
            + f"{{% else %}}{{{{ '<|' + m.role + '|>\\n' + m.content + {closer} }}}}{{% endif %}}{{% endfor %}}"
            + f"{{{{ '<|model|>\\n{'<|open|>' if self.opens_in_prompt else ''}' if add_generation_prompt }}}}"
        )

    def utterances(self, messages):
        """What the model has to write each time that a server lets it, up to the token at which it is stopped."""
        asked = max(at for at, message in enumerate(messages) if message["role"] == "user")
        for at, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            is_last, calls = at == len(messages) - 1, message.get("tool_calls", [])
            opening = "<|open|>" if self.wraps_replies and not self.opens_in_prompt else ""
            if "reasoning_content" in message and {"never": 0, "always": 1, "latest": at > asked}[self.reasoning]:
                opening += f"<think>{message['reasoning_content']}</think>"
            names = [call["id"] if self.calls_by_id else call["function"]["name"] for call in calls]
            written = [
                f"<|call|>{name} {call['function']['arguments']}" for name, call in zip(names, calls, strict=True)
            ]
            close = "<|close|>" if self.wraps_replies else ""
            if self.ends_otherwise and not calls:
                stop = "<|last|>"
            else:
                stop = "<|end|>" if self.closes_turns else "<|result|>" if calls else "</s>" if is_last else "<|user|>"
            if self.results_within_turn and calls and not is_last:
                said = [f"{call}<|result|>" for call in written]
                said[0] = opening + said[0]
                said += [message["content"] + close + stop] if message["content"] else []
            elif self.results_within_turn:
                said = [opening + "".join(written) + message["content"] + close + stop]
            else:
                said = [opening + message["content"] + "".join(written) + close + stop]
            yield from said if message.get("loss", True) else []


@st.composite
def habits(draw):
    def flag(is_possible=True):
        return is_possible and draw(st.booleans())

    closes, wraps = flag(), flag()
    within = flag(closes)
    return Habits(
        closes_turns=closes,
        ends_otherwise=flag(not closes),
        wraps_replies=wraps,
        opens_in_prompt=flag(wraps),
        results_within_turn=within,
        arguments_as_text=flag(),
        calls_by_id=flag(not within),
        ids_after_results=flag(),
        reasoning=draw(st.sampled_from(["never", "always", "latest"])),
        checks_calls=flag(not within),
    )


# Few words, some of them the template's own, so that texts repeat each other and the headings.
TEXTS = st.lists(st.sampled_from(["a", "add", "user", "model", "7", "<b>", '"x"', "a\nb"]), min_size=1, max_size=3).map(
    " ".join
)


@st.composite
def conversations(draw):
    ids = itertools.count()

    def reply(content, **more):
        extras = draw(st.fixed_dictionaries({}, optional={"reasoning_content": TEXTS, "loss": st.booleans()}))
        return {"role": "assistant", "content": content, **more, **extras}

    def call():
        function = {"name": draw(st.sampled_from(["add", "user"])), "arguments": json.dumps({"x": draw(TEXTS)})}
        return {"id": f"c{next(ids)}", "type": "function", "function": function}

    messages = [{"role": "system", "content": draw(TEXTS)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(TEXTS)})
        for count in draw(st.lists(st.integers(1, 2), max_size=2)):
            calls = [call() for _ in range(count)]
            messages.append(reply(draw(st.just("") | TEXTS), tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": one["id"], "content": draw(TEXTS)} for one in calls]
        messages.append(reply(draw(TEXTS)))
    ends = [at + 1 for at, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: draw(st.sampled_from(ends[::-1]))]


def encoded(template, messages, declared=(), tools=None):
    TOKENIZER.chat_template = template
    conversation = parse_example(
        Record({"messages": json.dumps(messages), "tools": tools}, "any", 1), SOURCE, len(TOKENIZER)
    )
    return ChatEncoder(TOKENIZER, DATA, TOKENIZER.convert_tokens_to_ids(list(declared))).encode(conversation, set())


def labelled(tokens):
    return "".join(TOKENIZER.decode([label for label in tokens.labels if label != -100]))


@settings(max_examples=400)
@given(habits(), conversations())
def test_the_targets_are_what_the_model_would_have_to_write(habits, messages):
    declared = ["<|last|>"] if habits.ends_otherwise else [] if habits.closes_turns else ["<|user|>"]
    declared += ["<|result|>"] if not habits.closes_turns else []
    tokens = encoded(habits.template, messages, declared, TOOLS)
    assert labelled(tokens) == "".join(habits.utterances(messages))
    if not habits.arguments_as_text:
        messages = json.loads(json.dumps(messages))
        for call in (call for message in messages for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    rendered = TOKENIZER.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert TOKENIZER.decode(tokens.input_ids) in (rendered, f"{rendered}</s>", f"{rendered}<|result|>")


CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "qarb", strict=True)]
PLAIN = (
    "{% for m in messages %}CHECK{{ '<|' + m.role.replace('assistant', 'model') + '|>' + m.content + '<|end|>' }}"
    "{% endfor %}{{ '<|model|>' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    "check", ["{{ raise_exception('too long') if m.content | length > 1 }}", "{{ m.content | length }}"]
)
def test_a_template_that_looks_into_the_text_is_not_refused(check):
    assert labelled(encoded(PLAIN.replace("CHECK", check), CHAT, ["<|end|>"])) == "a<|end|>b<|end|>"


def test_a_conversation_is_rendered_as_often_however_many_turns_it_has(monkeypatch):
    render, counts = ChatTemplate.render, []
    monkeypatch.setattr(ChatTemplate, "render", lambda *args: (counts.append(1), render(*args))[1])
    encoded(PLAIN.replace("CHECK", ""), CHAT)
    few = len(counts)
    assert labelled(encoded(PLAIN.replace("CHECK", ""), CHAT * 400)) == "a<|end|>b<|end|>" * 400
    assert len(counts) == 2 * few
