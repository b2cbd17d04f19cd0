"""Finding tool calls in a reply's text, in the formats that published chat templates write.

transformers parses a reply only if its tokenizer has a `response_template`, and most published tokenizers have none.
The formats fall into four families, each of which has a reader here:

- one object:           {"name": "f", "arguments": {"a": 1}}
- a name, then JSON:    [TOOL_CALLS]f[ARGS]{"a": 1}
- a tag per argument:   <function=f><parameter=a>1</parameter></function>
- Python:               [f(a=1)]
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    name: str
    # An object, or a string if the arguments are not JSON, such as source code.
    arguments: Any


class Unquoted(str):
    """An argument that was written between tags, where the number 7 and the string "7" look the same."""


# A reader gets the match of its format's opening. It returns the calls there and the position after them, or raises
# ValueError if they are malformed.
_Found = tuple[list[Call], int]
_Reader = Callable[[re.Match[str]], _Found]

_NAME = r"(?P<name>[\w.-]+)"
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*\'"""
# Gemma writes a string between two of these tokens, and escapes nothing in it.
_GEMMA_STRING = r'(?P<quote><\|"\|>|<escape>)(?P<quoted>.*?)(?P=quote)'
_STRING_OR_BRACKET = re.compile(rf"{_GEMMA_STRING}|{_STRING}|(?P<bracket>[][(){{}}])", re.DOTALL)
_STRING_OR_BARE_KEY = re.compile(rf"{_GEMMA_STRING}|{_STRING}|(?<=[{{(,])\s*(?P<key>[\w.-]+)\s*[:=]", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_HAS_ARGUMENTS = re.compile(rf"""["'](?:{"|".join(_ARGUMENT_KEYS)})["']\s*:""")
# Marks that announce a call. A reply that has such a mark has tried to make a call, whether or not it can be read.
_ANNOUNCES_A_CALL = re.compile(
    r"<[^<>]{0,10}(?:tool[_▁]?call|function_?call)|\[TOOL_CALLS\]|<\|python_(?:tag|start)\|>|<\|START_ACTION\|>",
    re.IGNORECASE,
)
_TAGGED_ARGUMENT = re.compile(
    r"""\s*(?:
        <parameter=(?P<key1>[^>]+)> \n? (?P<value1>.*?) \n? </parameter>
      | <[^<>]{0,10}parameter[ ]name="(?P<key2>[^"]+)"[^<>]*> (?P<value2>.*?) </[^<>]{0,10}parameter>
      | <arg_key>(?P<key3>[^<]+)</arg_key> \s* <arg_value>(?P<value3>.*?)</arg_value>
    )""",
    re.DOTALL | re.VERBOSE,
)
_ENDS_TAGGED_CALL = re.compile(r"\s*</[^<>]{0,10}(?:function|invoke|tool_call)>")
_NEXT_PYTHON_CALL = re.compile(rf"[\s,;]*{_NAME}(?=\()")


def calls_in(text: str) -> list[Call]:
    """List the tool calls in a text that has its special tokens. Raises ValueError if a call is malformed."""
    calls: list[Call] = []
    position = 0
    formats = [(pattern, read) for pattern, read in _FORMATS if pattern.search(text)]
    while openings := [(found, read) for pattern, read in formats if (found := pattern.search(text, position))]:
        opening, read = min(openings, key=lambda pair: pair[0].start())
        read_calls, position = read(opening)
        calls += read_calls
    if not calls and _ANNOUNCES_A_CALL.search(text):
        raise ValueError("a call is announced, and none can be read")
    return calls


def literal(text: str) -> Any:
    """Parse JSON, a Python literal, or the mixture of the two that some templates write. Raises ValueError."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            tree = ast.parse(text.strip(), mode="eval")
        return json.loads(json.dumps(ast.literal_eval(_WithJsonWords().visit(tree))))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _bracketed(text: str, start: int) -> str:
    """Return the text from the bracket at `start` to the bracket that closes it."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        if token["bracket"]:
            depth += 1 if token["bracket"] in "[({" else -1
            if not depth:
                return text[start : token.end()]
    raise ValueError("a bracket is never closed")


def _with_bare_keys(bracketed: str) -> Any:
    """Parse `(a=1, b="x")` or `{a:1,b:<|"|>x<|"|>}` as an object."""

    def as_json(token: re.Match[str]) -> str:
        if token["quote"]:
            return json.dumps(token["quoted"], ensure_ascii=False)
        return f'"{token["key"]}":' if token["key"] else token[0]

    arguments = literal(_STRING_OR_BARE_KEY.sub(as_json, f"{{{bracketed[1:-1]}}}"))
    if not isinstance(arguments, dict):
        raise ValueError("the arguments have no names")
    return arguments


def _read_object(opening: re.Match[str]) -> _Found:
    text = opening.string
    is_announced = bool(_ANNOUNCES_A_CALL.search(text, 0, opening.start()))
    if not is_announced and not _HAS_ARGUMENTS.search(text, opening.start()):
        # No later object is a call either, unless a mark announces it.
        announcement = _ANNOUNCES_A_CALL.search(text, opening.end())
        return [], announcement.start() if announcement else len(text)
    written = _bracketed(text, opening.start())
    value = literal(written)
    fields = value if isinstance(value, dict) else {}
    name = fields.get("name") or fields.get("tool_name")
    given = [fields[key] for key in _ARGUMENT_KEYS if key in fields]
    if not isinstance(name, str) or not (given or is_announced):
        return [], opening.end()  # This is other JSON, or it wraps a call, as {"type": "function", "function": ...}.
    arguments = (given[0] if given else None) or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = literal(arguments)
    return [Call(name, arguments)], opening.start() + len(written)


def _read_name_and_json(opening: re.Match[str]) -> _Found:
    written = _bracketed(opening.string, opening.end())
    return [Call(opening["name"], _with_bare_keys(written))], opening.end() + len(written)


def _read_tags(opening: re.Match[str]) -> _Found:
    arguments = {}
    position = opening.end()
    while argument := _TAGGED_ARGUMENT.match(opening.string, position):
        key, value = (group for group in argument.groups() if group is not None)
        arguments[key.strip()] = Unquoted(value)
        position = argument.end()
    if not (end := _ENDS_TAGGED_CALL.match(opening.string, position)):
        raise ValueError("a call's tag is never closed")
    return [Call(opening["name"], arguments)], end.end()


def _read_python(opening: re.Match[str]) -> _Found:
    calls = []
    position = opening.end()
    while call := _NEXT_PYTHON_CALL.match(opening.string, position):
        written = _bracketed(opening.string, call.end())
        calls.append(Call(call["name"].removesuffix(".call"), _with_bare_keys(written)))
        position = call.end() + len(written)
    return calls, position


# The opening of a call in each format, and its reader. Of two that match at one position, the first is used.
_OPENINGS: tuple[tuple[str, _Reader], ...] = (
    # Qwen, Hermes, Llama 3, Granite, Command R and the older Mistral models.
    (r"""\{\s*["'](?:name|tool_name|arguments|parameters|args|id|tool_call_id|type)["']\s*:""", _read_object),
    # Mistral.
    (rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{{)", _read_name_and_json),
    # Llama 3.1's custom tools, and Functionary.
    (rf"<function={_NAME}>\s*(?=\{{)", _read_name_and_json),
    # gpt-oss.
    (rf"\bto=functions\.{_NAME}[^{{]{{0,60}}<\|message\|>\s*(?=\{{)", _read_name_and_json),
    # DeepSeek V3 and V3.1, which write the bars at full width.
    (rf"<.tool▁call▁begin.>function<.tool▁sep.>{_NAME}\s*```json\s*(?=\{{)", _read_name_and_json),
    (rf"<.tool▁call▁begin.>{_NAME}<.tool▁sep.>\s*(?=\{{)", _read_name_and_json),
    # Kimi.
    (rf"functions\.{_NAME}:\d+\s*<\|tool_call_argument_begin\|>\s*(?=\{{)", _read_name_and_json),
    # Gemma.
    (rf"(?<=_call>)call:{_NAME}(?=\{{)", _read_name_and_json),
    # Qwen3-Coder, Qwen3.5 and Nemotron.
    (rf"<function={_NAME}>", _read_tags),
    # MiniMax, and DeepSeek from V3.2 on.
    (rf'<[^<>]{{0,10}}invoke name="{_NAME}">', _read_tags),
    # GLM.
    (rf"<tool_call>\s*{_NAME}(?=\s*<)", _read_tags),
    # LFM2, OLMo 3 and Llama, which may also write the list with no mark before it.
    (r"(?:<\|(?:tool_call_start|python_start|python_tag)\|>|<function_calls>)\s*\[?(?=\s*[\w.-]+\()", _read_python),
    (r"\A\s*\[(?=[\w.-]+\((?:\)|\s*\w+\s*=))", _read_python),
)
_FORMATS = [(re.compile(pattern), read) for pattern, read in _OPENINGS]
