"""What a record's keys mean: a conversation, a pair, or a prompt alone."""

from dataclasses import dataclass
from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.messages import (
    Message,
    Tool,
    common_start,
    is_message,
    is_missing,
    is_transcript,
    linked,
    message,
    messages_of,
    structure_of,
    text_of,
    tools_of,
    transcript_messages,
)

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question", "query", "problem", "input")
REPLY_KEYS = ("completion", "output", "response", "answer", "solution")
PAIR_KEYS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
TOOL_KEYS = ("tools", "functions")
_SYSTEM_KEYS = ("system", "system_prompt")
_DETAIL_KEYS = ("input", "context")
# Files with these often have other prompts or replies beside them, which are then not meant.
_PARTNERS = (("instruction", "output"), ("prompt", "completion"), ("problem", "solution"))
KEYS = frozenset(
    (
        *CONVERSATION_KEYS,
        *PROMPT_KEYS,
        *REPLY_KEYS,
        *(key for pair in PAIR_KEYS for key in pair),
        *TOOL_KEYS,
        *_SYSTEM_KEYS,
        *_DETAIL_KEYS,
        "history",
    )
)

Fields = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A record, whatever its layout."""

    conversations: list[list[Message]]
    """One, or the chosen and the rejected."""
    tools: list[Tool]
    prompt_length: int = 0
    """Replies among this many first messages are only context."""


def key_of(name: str) -> str:
    return name.strip().lower()


def conversation_of(record: Any) -> Example:
    fields = _fields(record)
    if key := _first(fields, CONVERSATION_KEYS):
        return _example(fields, [], [messages_of(fields[key], key)])
    prompt_key, reply_key = _prompt_and_reply_keys(fields)
    if not (prompt_key and reply_key):
        is_pair = any(chosen in fields for chosen, _ in PAIR_KEYS)
        fix = "pairs are for a DPOJob" if is_pair else "rename the fields"
        expected = "messages, conversations, instruction and output, or prompt and completion"
        raise _unknown(record, f"{expected}; {fix}")
    prompt, reply = _prompt(fields, prompt_key), _reply(fields, reply_key, prompt_key)
    history = _history(fields)
    if history:
        return _example(fields, [], [history + prompt + reply])
    return _example(fields, prompt, [reply])


def pair_of(record: Any) -> Example:
    fields = _fields(record)
    keys = next((pair for pair in PAIR_KEYS if all(key in fields for key in pair)), None)
    if not keys:
        raise _unknown(record, "chosen and rejected; single conversations are for an SFTJob")
    if isinstance(given := fields.get("input"), dict) and "messages" in given:
        fields = {**fields, "input": None, **given}
    prompt_key = _first(fields, (*CONVERSATION_KEYS, *PROMPT_KEYS))
    whole = _whole_conversations(fields, keys, prompt_key)
    if whole:
        pairs = zip(*whole, strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(map(len, whole)))
        return _example(fields, whole[0][:shared], [side[shared:] for side in whole])
    assert prompt_key
    if prompt_key in CONVERSATION_KEYS and _first(fields, PROMPT_KEYS):
        raise InputError(
            f"both {prompt_key} and {_first(fields, PROMPT_KEYS)} could be the prompt; remove one"
        )
    prompt = _history(fields) + _prompt(fields, prompt_key)
    return _example(fields, prompt, [_reply(fields, key, prompt_key) for key in keys])


def prompt_of(record: Any) -> Example:
    """The messages up to the last reply, which a record need not have."""
    fields = _fields(record)
    if any(all(key in fields for key in pair) for pair in PAIR_KEYS):
        pair = pair_of(record)
        return Example([pair.conversations[0][: pair.prompt_length]], pair.tools)
    key = _first(fields, CONVERSATION_KEYS) or _prompt_and_reply_keys(fields)[0]
    if not key:
        raise _unknown(record, "messages, conversations, instruction or prompt; rename the field")
    messages = _history(fields) + _prompt(fields, key)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return _example(fields, messages, [[]])


def _fields(record: Any) -> Fields:
    if not isinstance(record, dict):
        raise InputError('expected an object such as {"messages": [...]}')
    fields = {key_of(name): value for name, value in record.items()}
    for key in KEYS.intersection(fields) if len(fields) < len(record) else ():
        if sum(key_of(name) == key for name in record) > 1:
            raise InputError(f"two fields are named {key}; remove one")
    return fields


def _first(fields: Fields, keys: tuple[str, ...]) -> str | None:
    """The first that has a value. A table has every column in every row."""
    return next((k for k in keys if not is_missing(fields.get(k)) and fields[k] != ""), None)


def _prompt_and_reply_keys(fields: Fields) -> tuple[str | None, str | None]:
    for prompt, reply in _PARTNERS:
        if _first(fields, (prompt,)) and _first(fields, (reply,)):
            return prompt, reply
    replies = [key for key in REPLY_KEYS if _first(fields, (key,))]
    if len(replies) > 1:
        raise InputError(f"both {replies[0]} and {replies[1]} could be the reply; remove one")
    prompts = (key for key in PROMPT_KEYS if key in fields)
    empty_replies = (key for key in REPLY_KEYS if key in fields)
    return (
        _first(fields, PROMPT_KEYS) or next(prompts, None),
        replies[0] if replies else next(empty_replies, None),
    )


def _unknown(record: dict[str, Any], expected: str) -> InputError:
    found = ", ".join(f"{key!r:.60}" for key in list(record)[:20]) or "none"
    return InputError(f"its fields are {found}, and it needs {expected}")


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or is_message(value)


def _prompt(fields: Fields, key: str) -> list[Message]:
    value = fields[key]
    if key in CONVERSATION_KEYS or _holds_messages(value):
        return messages_of(value, key)
    if _is_open_transcript(value):
        return transcript_messages(value.rstrip())[:-1]
    keys = dict.fromkeys([key, *_DETAIL_KEYS])
    parts = (text_of(fields.get(part), part) for part in keys)
    return [message("user", "\n".join(filter(None, parts)))]


def _is_open_transcript(value: Any) -> bool:
    return (
        isinstance(value, str)
        and value.rstrip().endswith("\n\nAssistant:")
        and is_transcript(value)
    )


def _reply(fields: Fields, key: str, prompt_key: str) -> list[Message]:
    if _holds_messages(fields[key]):
        return messages_of(fields[key], key)
    text = text_of(fields[key], key)
    is_continued = _is_open_transcript(fields[prompt_key])
    return [message("assistant", text.removeprefix(" ") if is_continued else text)]


def _history(fields: Fields) -> list[Message]:
    turns = structure_of(fields.get("history"), "history") or []
    if not isinstance(turns, list) or any(map(is_message, turns)):
        return messages_of(turns, "history")
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        if not isinstance(turn, list) or len(turn) != 2:
            raise InputError(f"history[{index}] is {turn!r:.60}, not [prompt, reply]")
        texts = (text_of(text, f"history[{index}]") for text in turn)
        messages += map(message, ("user", "assistant"), texts, strict=True)
    return messages


def _whole_conversations(
    fields: Fields, keys: tuple[str, str], prompt_key: str | None
) -> list[list[Message]] | None:
    """Both sides of a pair, if each holds its own prompt."""
    values = [fields[key] for key in keys]
    if all(map(_holds_messages, values)):
        sides = list(map(messages_of, values, keys, strict=True))
        if not prompt_key:
            return sides
        if not all(side and side[0]["role"] != "assistant" for side in sides):
            return None
        # A prompt beside them usually repeats their start, but may be a system message.
        given = _prompt(fields, prompt_key) if _holds_messages(fields[prompt_key]) else []
        return sides if not given or given[0] in sides[0] else [given + side for side in sides]
    if all(isinstance(value, str) and is_transcript(value) for value in values):
        return list(map(transcript_messages, values))
    if prompt_key:
        return None
    texts = list(map(text_of, values, keys, strict=True))
    if any(key in fields for key in PROMPT_KEYS):
        return [[message("user", ""), message("assistant", text)] for text in texts]
    shared = common_start(*texts)
    end = next((i for i in (shared.rfind("\n"), shared.rfind(" ")) if i > 0), len(shared))
    if not shared[:end].strip():
        raise _unknown(fields, f"a prompt, since {keys[0]} and {keys[1]} do not begin alike")
    asked = message("user", shared[:end].rstrip())
    return [[asked, message("assistant", text[end:].lstrip())] for text in texts]


def _example(fields: Fields, prompt: list[Message], endings: list[list[Message]]) -> Example:
    key = _first(fields, _SYSTEM_KEYS)
    opening = prompt or endings[0]
    has_system = bool(opening) and opening[0]["role"] == "system"
    if key and not has_system:
        prompt = [message("system", text_of(fields[key], key)), *prompt]
    key = _first(fields, TOOL_KEYS)
    tools = tools_of(fields[key], key) if key else []
    return Example([linked(prompt + ending) for ending in endings], tools, len(prompt))
