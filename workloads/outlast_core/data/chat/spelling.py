"""Writes as plain text what a template would leave out. Tools take the form of Hermes and Qwen."""

import json
import re
from itertools import groupby
from typing import Any

from outlast_core.data.chat.messages import Message, Tool, message

_TOOLS_PROMPT = """You may call these functions:
<tools>
{}
</tools>
To call one, write a JSON object with its "name" and "arguments" in <tool_call></tool_call>."""
_LISTING = re.compile(r"<tools>((?:(?!</?tools>).)*+)</tools>", re.DOTALL)
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)["']""")
_RESULT = re.compile(
    r"<tool_response>\n?((?:(?!</?tool_response>).)*?)\n?</tool_response>", re.DOTALL
)


def unlisted(tools: list[Tool], messages: list[Message]) -> list[Tool]:
    """Those that no system message lists already, as those of Hermes's data do."""
    system = "".join(entry["content"] for entry in messages if entry["role"] == "system")
    names = _NAME.findall("".join(_LISTING.findall(system)))
    return [tool for tool in tools if tool["function"]["name"] not in names]


def with_bare_results(messages: list[Message]) -> list[Message]:
    """Without the tags of Hermes's data, in which one turn holds all the results."""
    bare = []
    for entry in messages:
        parts = _RESULT.split(entry["content"]) if entry["role"] == "tool" else []
        is_tagged = len(parts) > 1 and not "".join(parts[::2]).strip()
        bare += [{**entry, "content": text} for text in parts[1::2]] if is_tagged else [entry]
    return bare


def with_tools_as_text(messages: list[Message], tools: list[Tool]) -> list[Message]:
    text = _TOOLS_PROMPT.format("\n".join(map(_json, tools)))
    if messages[0]["role"] == "system":
        return [message("system", f"{messages[0]['content']}\n\n{text}"), *messages[1:]]
    return [message("system", text), *messages]


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    spelt = []
    for are_results, run in groupby(messages, lambda entry: entry["role"] == "tool"):
        if are_results:
            results = (_tagged("tool_response", entry["content"]) for entry in run)
            spelt.append(message("user", "\n".join(results)))
        else:
            spelt += map(_without_calls, run)
    return spelt


def with_arguments_as_json(messages: list[Message]) -> list[Message]:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return {**call, "function": {**function, "arguments": _json(function["arguments"])}}

    return [
        {**entry, "tool_calls": list(map(written, entry["tool_calls"]))}
        if "tool_calls" in entry
        else entry
        for entry in messages
    ]


def with_system_as_user(messages: list[Message]) -> list[Message]:
    """A system message opens the user's message that follows it."""
    folded: list[Message] = []
    follows_system = False
    for entry in messages:
        if follows_system and entry["role"] in ("system", "user"):
            folded[-1] = message("user", f"{folded[-1]['content']}\n\n{entry['content']}")
        else:
            folded.append(message("user", entry["content"]) if entry["role"] == "system" else entry)
        follows_system = entry["role"] == "system"
    return folded


def _without_calls(entry: Message) -> Message:
    if "tool_calls" not in entry:
        return entry
    calls = [_tagged("tool_call", _json(call["function"])) for call in entry["tool_calls"]]
    rest = {key: value for key, value in entry.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [entry["content"], *calls]))}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
