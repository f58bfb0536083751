"""Messages and tools, from the ways that people write them to the one that templates take."""

import json
import math
import os
import re
from typing import Any

from outlast_api.errors import InputError

# Finding each reply renders the conversation up to it.
MAX_MESSAGES = 2000

Message = dict[str, Any]
"""`role` and `content`. A reply may add `tool_calls`, `reasoning_content` and `weight`, and a
tool's result `tool_call_id` and `name`."""
Tool = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
_TEXT_KEYS = ("content", "value", "text")
CONTENT_KEYS = (*_TEXT_KEYS, "tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TRANSCRIPT = re.compile(r"\s*Human:.*?\n\nAssistant:", re.DOTALL)
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) or is_message(value)


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_of(value: Any, key: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if type(value) is int:
        return str(value)
    raise InputError(f"{key} is {value!r:.60}, not a string; put it in quotes")


def structure_of(value: Any, key: str) -> Any:
    """A list or object, which may be written as JSON inside a string."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{key} is a string that is not JSON ({error}): {value!r:.60}") from None


def messages_of(value: Any, key: str) -> list[Message]:
    given = structure_of(value, key)
    if isinstance(given, dict):
        given = [given]
    if not isinstance(given, list | None):
        raise InputError(f"{key} is {given!r:.60}, not a list of messages")
    return [_message(entry, f"{key}[{index}]") for index, entry in enumerate(given or [])]


def history_of(value: Any) -> list[Message]:
    """Of Alpaca's [[prompt, reply], ...], or of messages."""
    turns = structure_of(value, "history") or []
    if not isinstance(turns, list) or any(map(is_message, turns)):
        return messages_of(turns, "history")
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        if not isinstance(turn, list) or len(turn) != 2:
            raise InputError(f"history[{index}] is {turn!r:.60}, not [prompt, reply]")
        texts = (text_of(text, f"history[{index}]") for text in turn)
        messages += map(message, ("user", "assistant"), texts, strict=True)
    return messages


def is_transcript(text: str) -> bool:
    return bool(_TRANSCRIPT.match(text))


def transcript_messages(text: str) -> list[Message]:
    """Of a text such as `\\n\\nHuman: Hello\\n\\nAssistant: Hi`."""
    _, *parts = _SPEAKER.split("\n\n" + text.lstrip())
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [message(_ROLES[speaker.lower()], content) for speaker, content in turns]


def tools_of(value: Any, key: str) -> list[Tool]:
    """Each as OpenAI writes it: {"type": "function", "function": {...}}."""
    given = structure_of(value, key) or []
    tools = []
    for index, entry in enumerate(given if isinstance(given, list) else [given]):
        tool = structure_of(entry, f"{key}[{index}]")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{key}[{index}] is {entry!r:.60}, not a tool with a name")
        if function is tool:
            function = {name: part for name, part in tool.items() if name != "type"}
        tools.append({"type": "function", "function": function})
    return tools


def linked(messages: list[Message]) -> list[Message]:
    """Gives each tool call an id and each result its call's, which some templates demand."""
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"it has more than {MAX_MESSAGES:,} messages; split the conversation")
    result: list[Message] = []
    unanswered: dict[str, str] = {}
    made = 0
    for entry in messages:
        if "tool_calls" in entry:
            numbered = enumerate(entry["tool_calls"], made + 1)
            # Mistral's template wants nine letters or digits.
            calls = [{"id": f"call{number:05}", **call} for number, call in numbered]
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
            entry, made = {**entry, "tool_calls": calls}, made + len(calls)
        elif entry["role"] == "tool" and unanswered:
            call_id = entry.get("tool_call_id", next(iter(unanswered)))
            if call_id in unanswered:
                entry = {"tool_call_id": call_id, "name": unanswered.pop(call_id), **entry}
        result.append(entry)
    return result


def _message(given: Any, key: str) -> Message:
    if not is_message(given):
        raise InputError(f'{key} is {given!r:.60}, not {{"role": ..., "content": ...}}')
    name = given.get("role") or given.get("from")
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise InputError(f"{key} has the role {name!r:.40}; use system, user, assistant or tool")
    content = next((given[k] for k in _TEXT_KEYS if given.get(k) not in (None, "")), "")
    calls = given.get("tool_calls") or given.get("function_call")
    if role == "call":
        role, content, calls = "assistant", "", content
    elif given.keys().isdisjoint(CONTENT_KEYS):
        raise InputError(f"{key} has no content (found: {', '.join(map(repr, given)):.200})")
    if (
        role == "tool"
        and isinstance(content, dict | list | float | bool)
        and not _has_parts(content)
    ):
        content = json.dumps(content, ensure_ascii=False, default=str)
    result = message(role, _content(content, f"{key}.content"))
    if role == "assistant":
        result |= _reply_fields(given, calls, key)
    if role == "tool":
        result |= {k: text_of(given[k], k) for k in ("tool_call_id", "name") if given.get(k)}
    return result


def _reply_fields(given: dict[str, Any], calls: Any, key: str) -> Message:
    fields: Message = {}
    if calls := structure_of(calls, f"{key}'s tool call"):
        listed = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = [_call(call, f"{key}'s tool call") for call in listed]
    if reasoning := next((given[name] for name in _REASONING_KEYS if given.get(name)), None):
        fields["reasoning_content"] = fields["thinking"] = text_of(reasoning, f"{key}.reasoning")
    weight = given.get("weight")
    if not is_missing(weight) and weight not in (0, 1, "0", "1"):
        raise InputError(f"{key}.weight is {weight!r:.40}; use 0 to leave the reply out, or 1")
    if weight in (0, "0"):
        fields["weight"] = 0
    return fields


def _call(given: Any, key: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f'{key} is {given!r:.60}, not {{"name": ..., "arguments": ...}}')
    written = function.get("arguments", function.get("parameters"))
    arguments = structure_of(written, f"{key}'s arguments") or {}
    call_id = {"id": text_of(given["id"], f"{key}'s id")} if given.get("id") else {}
    named = {"name": function["name"], "arguments": arguments}
    return {**call_id, "type": "function", "function": named}


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") == "text" for part in content
    )


def _content(given: Any, key: str) -> str:
    if not isinstance(given, list):
        return text_of(given, key)
    for part in given:
        if not isinstance(part, dict) or part.get("type", "text") != "text" or "text" not in part:
            raise InputError(f"{key} holds {part!r:.60}, and only text can be trained on")
    return "".join(text_of(part["text"], key) for part in given)
