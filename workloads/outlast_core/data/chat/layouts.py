"""What a record's keys mean: a conversation, a pair, or a prompt alone."""

from dataclasses import dataclass, field
from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.embedded import messages_or_text
from outlast_core.data.chat.fields import (
    CONVERSATION_KEYS,
    PAIR_KEYS,
    PROMPT_KEYS,
    REPLY_KEYS,
    SYSTEM_KEYS,
    TOOL_KEYS,
    Fields,
    fields_of,
    first,
    given,
)
from outlast_core.data.chat.leftovers import (
    check_no_other_prompt,
    check_no_other_reply,
    check_no_unknown_prompt,
)
from outlast_core.data.chat.messages import (
    Message,
    Tool,
    common_start,
    history_of,
    holds_messages,
    is_transcript,
    linked,
    message,
    messages_of,
    text_of,
    tools_of,
    transcript_messages,
)
from outlast_core.data.chat.prompts import is_open_transcript, prompt_key_of, whole_prompt


@dataclass(frozen=True)
class Example:
    """A record, whatever its layout."""

    conversations: list[list[Message]]
    """One, or the chosen and the rejected."""
    tools: list[Tool]
    prompt_length: int = 0
    """Replies among this many first messages are only context."""
    keys: set[str] = field(default_factory=set, compare=False)
    """Those of the fields that it was made from."""


def conversation_of(record: Any) -> Example:
    fields = fields_of(record)
    prompt_key = prompt_key_of(fields) or _blank(fields, PROMPT_KEYS)
    if prompt_key in CONVERSATION_KEYS:
        return _from_messages(fields, prompt_key)
    reply_key = first(fields, REPLY_KEYS) or _blank(fields, REPLY_KEYS)
    if not (prompt_key and reply_key):
        expected = "messages, conversations, instruction and output, or prompt and completion"
        raise _unknown(record, f"{expected}; {_fix(fields)}")
    prompt, reply = whole_prompt(fields, prompt_key), _reply(fields, reply_key, prompt_key)
    check_no_other_reply(fields, reply, reply_key)
    if history_of(fields.get("history")):
        return _example(fields, [], [prompt + reply])
    return _example(fields, prompt, [reply])


def pair_of(record: Any) -> Example:
    fields = fields_of(record)
    complete = [pair for pair in PAIR_KEYS if all(key in fields for key in pair)]
    if not complete:
        raise _unknown(record, "chosen and rejected; single conversations are for an SFTJob")
    keys = next((pair for pair in complete if given(fields, pair)), complete[0])
    fields.update({key: messages_or_text(fields.take(key), key) for key in keys})
    if first(fields, PROMPT_KEYS) == "input":
        request = messages_or_text(fields["input"], "input", may_be_request=True)
        if isinstance(request, dict) and "messages" in request:
            fields.take("input")
            fields.update({"input": None, **request})
    prompt_key = prompt_key_of(fields)
    whole = _whole_conversations(fields, keys, prompt_key)
    if whole:
        check_no_other_prompt(fields, whole[0] + whole[1], keys[0])
        pairs = zip(*whole, strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(map(len, whole)))
        return _example(fields, whole[0][:shared], [side[shared:] for side in whole])
    assert prompt_key
    prompt = whole_prompt(fields, prompt_key)
    return _example(fields, prompt, [_reply(fields, key, prompt_key) for key in keys])


def prompt_of(record: Any) -> Example:
    """The messages up to the last reply, which a record need not have."""
    fields = fields_of(record)
    if any(all(key in fields for key in pair) for pair in PAIR_KEYS):
        pair = pair_of(record)
        return Example([pair.conversations[0][: pair.prompt_length]], pair.tools)
    key = prompt_key_of(fields) or _blank(fields, PROMPT_KEYS)
    if not key:
        raise _unknown(record, "messages, conversations, instruction or prompt; rename the field")
    messages = whole_prompt(fields, key)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return _example(fields, messages, [[]])


def _from_messages(fields: Fields, key: str) -> Example:
    """If they end before the reply, another field may hold it."""
    messages, reply_key = whole_prompt(fields, key), first(fields, REPLY_KEYS)
    if reply_key and messages and messages[-1]["role"] != "assistant":
        reply = _reply(fields, reply_key, key)
        check_no_other_reply(fields, reply, reply_key)
        return _example(fields, messages, [reply])
    check_no_other_reply(fields, messages, key)
    return _example(fields, [], [messages])


def _fix(fields: Fields) -> str:
    if any(chosen in fields for chosen, _ in PAIR_KEYS):
        return "pairs are for a DPOJob"
    if "text" in fields:
        return "a whole or templated text does not mark its replies, so give its messages"
    return "rename the fields"


def _blank(fields: Fields, keys: tuple[str, ...]) -> str | None:
    """With a field that is only empty, a record is dropped rather than refused."""
    return next((key for key in keys if key in fields), None)


def _unknown(record: dict[str, Any], expected: str) -> InputError:
    found = ", ".join(f"{key!r:.60}" for key in list(record)[:20]) or "none"
    return InputError(f"its fields are {found}, and it needs {expected}")


def _reply(fields: Fields, key: str, prompt_key: str) -> list[Message]:
    value, asked = fields.take(key), fields[prompt_key]
    # After a prompt that is text, JSON is what the model is to write.
    if holds_messages(asked):
        value = messages_or_text(value, key)
    if holds_messages(value):
        return messages_of(value, key)
    text = text_of(value, key)
    return [message("assistant", text.removeprefix(" ") if is_open_transcript(asked) else text)]


def _whole_conversations(
    fields: Fields, keys: tuple[str, str], prompt_key: str | None
) -> list[list[Message]] | None:
    """Both sides of a pair, if each holds its own prompt."""
    values = [fields[key] for key in keys]
    if all(map(holds_messages, values)):
        sides = list(map(messages_of, values, keys, strict=True))
        if not prompt_key:
            return sides
        if not all(side and side[0]["role"] != "assistant" for side in sides):
            return None
        # A prompt beside them usually repeats their start, but may be a system message.
        asked = fields[prompt_key]
        start = messages_of(asked, prompt_key) if holds_messages(asked) else []
        if not start or start[0] in sides[0]:
            return sides
        fields.take(prompt_key)
        return [start + side for side in sides]
    if all(isinstance(value, str) and is_transcript(value) for value in values):
        return list(map(transcript_messages, values))
    if prompt_key:
        return None
    return _split_texts(fields, keys)


def _split_texts(fields: Fields, keys: tuple[str, str]) -> list[list[Message]]:
    """Both sides of a pair of plain strings, whose common start is the prompt."""
    texts = [text_of(fields[key], key) for key in keys]
    if _blank(fields, PROMPT_KEYS):
        return [[message("user", ""), message("assistant", text)] for text in texts]
    check_no_unknown_prompt(fields)
    shared = common_start(*texts)
    end = next((i for i in (shared.rfind("\n"), shared.rfind(" ")) if i > 0), len(shared))
    if not shared[:end].strip():
        raise _unknown(fields, f"a prompt, since {keys[0]} and {keys[1]} do not begin alike")
    asked = message("user", shared[:end].rstrip())
    return [[asked, message("assistant", text[end:].lstrip())] for text in texts]


def _example(fields: Fields, prompt: list[Message], endings: list[list[Message]]) -> Example:
    for key in given(fields, SYSTEM_KEYS):
        text, opening = text_of(fields[key], key), prompt or endings[0]
        if not opening or opening[0]["role"] != "system":
            fields.take(key)
            prompt = [message("system", text), *prompt]
        elif text.strip() not in opening[0]["content"]:
            raise InputError(f"{key} differs from the record's other system message; remove one")
    tools: list[Tool] = []
    for key in given(fields, TOOL_KEYS):
        tools += [tool for tool in tools_of(fields.take(key), key) if tool not in tools]
    conversations = [linked(prompt + ending) for ending in endings]
    return Example(conversations, tools, len(prompt), fields.taken)
