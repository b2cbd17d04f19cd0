"""Converting Anthropic-style tool traces, whose calls, results and reasoning are content blocks, to OpenAI's form."""

from typing import Any

_BLOCK_TYPES = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def as_openai_turns(turn: Any, earlier: list[dict[str, Any]]) -> list[Any]:
    """Convert one turn to OpenAI's form. Each `tool_result` block becomes a separate turn with the role `tool`.

    `earlier` holds the preceding messages. They are searched for the tool call that a result answers, to get the
    function's name.
    """
    content = turn.get("content") if isinstance(turn, dict) else None
    if not isinstance(content, list) or not any(_type_of(block) in _BLOCK_TYPES for block in content):
        return [turn]
    blocks = {kind: [block for block in content if _type_of(block) == kind] for kind in _BLOCK_TYPES}
    rest = turn | {"content": [block for block in content if _type_of(block) not in _BLOCK_TYPES]}
    if blocks["thinking"]:
        rest["reasoning_content"] = "\n\n".join(map(_reasoning, blocks["thinking"]))
    if blocks["tool_use"]:
        rest["tool_calls"] = [
            {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
            for block in blocks["tool_use"]
        ]
    results = [_result(block, earlier) for block in blocks["tool_result"]]
    return results if results and not rest["content"] else [*results, rest]


def as_openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool definition to OpenAI's form.

    The input may already be in OpenAI's form, or be a bare function schema, or be in Anthropic's form.
    """
    if "function" in tool:
        return tool
    if "input_schema" in tool:
        described = {key: tool[key] for key in ("name", "description") if key in tool}
        tool = described | {"parameters": tool["input_schema"]}
    return {"type": "function", "function": tool}


def _type_of(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _reasoning(block: dict[str, Any]) -> str:
    """Return the text of a `thinking` content block.

    The text is under the key `thinking` or `text`. In Mistral's format it is a nested list of text parts.
    """
    thinking = block.get("thinking") or block.get("text") or ""
    if isinstance(thinking, list):
        return "".join(_reasoning(part) if isinstance(part, dict) else str(part) for part in thinking)
    return str(thinking)


def _result(block: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, Any]:
    call_id = block.get("tool_use_id")
    calls = (call for message in reversed(earlier) for call in message.get("tool_calls", ()))
    name = next((call["function"]["name"] for call in calls if call.get("id") == call_id), None)
    return {"role": "tool", "content": block.get("content") or "", "tool_call_id": call_id, "name": name}
