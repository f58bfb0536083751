"""What a template writes and what it leaves out, learnt by rendering small conversations."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from outlast_api.errors import InputError
from outlast_core.data.chat.messages import Message, Tool, common_start, linked, message
from outlast_core.data.chat.spelling import with_arguments_as_json
from outlast_core.data.chat.template import Template

_SYSTEM, _QUESTION, _ANSWER, _NEXT, _LAST = (f"probe{number}" for number in range(5))
_VALUE, _RESULT, _PURPOSE = (f"probe{number}" for number in range(5, 8))
_EXCHANGE = [message("user", _QUESTION), message("assistant", _ANSWER)]
_CHAT = [*_EXCHANGE, message("user", _NEXT), message("assistant", _LAST)]
_PARAMETERS = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "A word."}},
    "required": ["word"],
}
_FUNCTION = {"name": "look", "description": _PURPOSE, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"type": "function", "function": {"name": "look", "arguments": {"word": _VALUE}}}
_TOOL_CHAT = linked(
    [
        message("user", _QUESTION),
        {**message("assistant", ""), "tool_calls": [_CALL]},
        message("tool", _RESULT),
        message("assistant", _LAST),
    ]
)


@dataclass(frozen=True)
class Dialect:
    last_stop: str | None
    """The token with which it ends the last reply, if any."""
    earlier_stop: str | None
    call_stop: str | None
    """None if it cannot write tool calls and their results."""
    wants_json_arguments: bool
    writes_tools: bool
    writes_system: bool
    header_length: int
    """The characters in its generation prompt."""
    turn_tokens: list[str]
    """The added tokens that frame turns. Not all tokenizers call them special."""
    before_prompt: str
    """What it writes before a user's text, without white space at its ends."""
    after_prompt: str
    """What follows that text when it asks for a reply."""


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(set(tokens), key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def learn_dialect(template: Template, added: list[str], declared_stops: list[str]) -> Dialect:
    """`added` are the tokenizer's added tokens."""
    exchange, chat = template.render(_EXCHANGE, []), template.render(_CHAT, [])
    if not all(text in chat for text in (_QUESTION, _ANSWER, _NEXT, _LAST)):
        raise InputError(
            "the chat template does not write the content of each user's and assistant's message; "
            f"give the text of a Jinja template that does. It wrote {chat!r:.100}"
        )
    tokens = any_of(token for token in added if len(token.strip()) > 1)
    at_end = tokens.findall(exchange.rpartition(_ANSWER)[2])
    gap = chat.partition(_NEXT)[0].rpartition(_ANSWER)[2]
    between = tokens.findall(gap)
    candidates = [token for token in at_end if token in between] or at_end
    last_stop = _first([token for token in candidates if token in declared_stops] or candidates)
    earlier_stop = last_stop and (last_stop if last_stop in between else _first(between))

    wants_json = not _writes_calls(template, _TOOL_CHAT)
    tool_chat = with_arguments_as_json(_TOOL_CHAT) if wants_json else _TOOL_CHAT
    call_stop = None
    if last_stop and _writes_calls(template, tool_chat):
        after = tokens.findall(_attempt(template, tool_chat[:2], _TOOLS).rpartition(_VALUE)[2])
        stops = [token for token in after if token in (last_stop, *declared_stops)]
        call_stop = _first(stops or after[-1:])

    unasked, asked = (template.render(_EXCHANGE[:1], [], ask) for ask in (False, True))
    return Dialect(
        last_stop=last_stop,
        earlier_stop=earlier_stop,
        call_stop=call_stop,
        wants_json_arguments=wants_json,
        writes_tools=_PURPOSE in _attempt(template, _CHAT, _TOOLS),
        writes_system=_SYSTEM in _attempt(template, [message("system", _SYSTEM), *_CHAT], []),
        header_length=len(asked) - len(common_start(unasked, asked)),
        turn_tokens=sorted(set(tokens.findall(chat.partition(_NEXT)[0]))),
        before_prompt=(gap.partition(earlier_stop)[2] if earlier_stop else gap).strip(),
        after_prompt=asked.rpartition(_QUESTION)[2].strip(),
    )


def _first(tokens: list[str]) -> str | None:
    return tokens[0] if tokens else None


def _writes_calls(template: Template, chat: list[Message]) -> bool:
    text = _attempt(template, chat, _TOOLS)
    return _VALUE in text and _RESULT in text


def _attempt(template: Template, messages: list[Message], tools: list[Tool]) -> str:
    try:
        return template.render(messages, tools)
    except InputError:
        return ""
