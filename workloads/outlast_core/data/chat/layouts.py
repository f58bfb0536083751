"""What a record's keys mean: a conversation, a pair, or a prompt alone."""

from dataclasses import dataclass
from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.fields import (
    CONVERSATION_KEYS,
    DETAIL_KEYS,
    PAIR_KEYS,
    PROMPT_KEYS,
    QUESTION_KEYS,
    REPLY_KEYS,
    SYSTEM_KEYS,
    TOOL_KEYS,
    Fields,
    fields_of,
    first,
    given,
)
from outlast_core.data.chat.leftovers import both, check_no_other_prompt, check_no_other_reply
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

# With these, other prompts or replies beside them are taken for copies.
_PARTNERS = (("instruction", "output"), ("prompt", "completion"), ("problem", "solution"))


@dataclass(frozen=True)
class Example:
    """A record, whatever its layout."""

    conversations: list[list[Message]]
    """One, or the chosen and the rejected."""
    tools: list[Tool]
    prompt_length: int = 0
    """Replies among this many first messages are only context."""


def conversation_of(record: Any) -> Example:
    fields = fields_of(record)
    if key := first(fields, CONVERSATION_KEYS):
        return _from_messages(fields, key)
    prompt_key, reply_key = _prompt_and_reply_keys(fields)
    if not (prompt_key and reply_key):
        expected = "messages, conversations, instruction and output, or prompt and completion"
        raise _unknown(record, f"{expected}; {_fix(fields)}")
    prompt, reply = _prompt(fields, prompt_key), _reply(fields, reply_key, prompt_key)
    history = history_of(fields.get("history"))
    check_no_other_prompt(fields, history + prompt, prompt_key)
    check_no_other_reply(fields, reply, reply_key)
    if history:
        return _example(fields, [], [history + prompt + reply])
    return _example(fields, prompt, [reply])


def pair_of(record: Any) -> Example:
    fields = fields_of(record)
    complete = [pair for pair in PAIR_KEYS if all(key in fields for key in pair)]
    if not complete:
        raise _unknown(record, "chosen and rejected; single conversations are for an SFTJob")
    keys = next((pair for pair in complete if given(fields, pair)), complete[0])
    if isinstance(request := fields.get("input"), dict) and "messages" in request:
        fields = {**fields, "input": None, **request}
    prompt_key = first(fields, (*CONVERSATION_KEYS, *PROMPT_KEYS))
    whole = _whole_conversations(fields, keys, prompt_key)
    if whole:
        check_no_other_prompt(fields, whole[0] + whole[1], keys[0])
        pairs = zip(*whole, strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(map(len, whole)))
        return _example(fields, whole[0][:shared], [side[shared:] for side in whole])
    assert prompt_key
    prompt = _whole_prompt(fields, prompt_key)
    return _example(fields, prompt, [_reply(fields, key, prompt_key) for key in keys])


def prompt_of(record: Any) -> Example:
    """The messages up to the last reply, which a record need not have."""
    fields = fields_of(record)
    if any(all(key in fields for key in pair) for pair in PAIR_KEYS):
        pair = pair_of(record)
        return Example([pair.conversations[0][: pair.prompt_length]], pair.tools)
    key = first(fields, CONVERSATION_KEYS) or _prompt_and_reply_keys(fields)[0]
    if not key:
        raise _unknown(record, "messages, conversations, instruction or prompt; rename the field")
    messages = _whole_prompt(fields, key)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return _example(fields, messages, [[]])


def _from_messages(fields: Fields, key: str) -> Example:
    """If they end before the reply, another field may hold it."""
    messages, reply_key = _whole_prompt(fields, key), _reply_key(fields)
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


def _reply_key(fields: Fields) -> str | None:
    replies = given(fields, REPLY_KEYS)
    return next((key for key in replies if key != "answer"), "answer" if replies else None)


def _prompt_and_reply_keys(fields: Fields) -> tuple[str | None, str | None]:
    for prompt, reply in _PARTNERS:
        if first(fields, (prompt,)) and first(fields, (reply,)):
            return prompt, reply
    replies = given(fields, REPLY_KEYS)
    if len(replies) > 1:
        raise both(replies[0], replies[1], "reply")
    prompts = (key for key in PROMPT_KEYS if key in fields)
    empty_replies = (key for key in REPLY_KEYS if key in fields)
    return (
        first(fields, PROMPT_KEYS) or next(prompts, None),
        replies[0] if replies else next(empty_replies, None),
    )


def _unknown(record: dict[str, Any], expected: str) -> InputError:
    found = ", ".join(f"{key!r:.60}" for key in list(record)[:20]) or "none"
    return InputError(f"its fields are {found}, and it needs {expected}")


def _prompt(fields: Fields, key: str) -> list[Message]:
    value = fields[key]
    if key in CONVERSATION_KEYS or holds_messages(value):
        return messages_of(value, key)
    if _is_open_transcript(value):
        return transcript_messages(value.rstrip())[:-1]
    # An instruction is often the same in every record, and the question what it applies to.
    questions = given(fields, QUESTION_KEYS)[:1] if key == "instruction" else []
    keys = dict.fromkeys([key, *questions, *DETAIL_KEYS])
    text, *parts = (text_of(fields.get(part), part) for part in keys)
    if key == "prompt" and first(fields, ("instruction", *QUESTION_KEYS)):
        # Then it was put together from the other fields.
        parts = [part for part in parts if part not in text]
    return [message("user", "\n".join(filter(None, [text, *parts])))]


def _whole_prompt(fields: Fields, key: str) -> list[Message]:
    history, prompt = history_of(fields.get("history")), _prompt(fields, key)
    turns = [entry for entry in prompt if entry["role"] != "system"]
    if history and turns[: len(history)] != history:
        opening = prompt[:1] if prompt and prompt[0]["role"] == "system" else []
        prompt = opening + history + prompt[len(opening) :]
    check_no_other_prompt(fields, prompt, key)
    return prompt


def _is_open_transcript(value: Any) -> bool:
    return (
        isinstance(value, str)
        and value.rstrip().endswith("\n\nAssistant:")
        and is_transcript(value)
    )


def _reply(fields: Fields, key: str, prompt_key: str) -> list[Message]:
    if holds_messages(fields[key]):
        return messages_of(fields[key], key)
    text = text_of(fields[key], key)
    is_continued = _is_open_transcript(fields[prompt_key])
    return [message("assistant", text.removeprefix(" ") if is_continued else text)]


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
        start = _prompt(fields, prompt_key) if holds_messages(fields[prompt_key]) else []
        return sides if not start or start[0] in sides[0] else [start + side for side in sides]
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
    for key in given(fields, SYSTEM_KEYS):
        text, opening = text_of(fields[key], key), prompt or endings[0]
        if not opening or opening[0]["role"] != "system":
            prompt = [message("system", text), *prompt]
        elif text.strip() not in opening[0]["content"]:
            raise InputError(f"{key} differs from the record's other system message; remove one")
    tools: list[Tool] = []
    for key in given(fields, TOOL_KEYS):
        tools += [tool for tool in tools_of(fields[key], key) if tool not in tools]
    return Example([linked(prompt + ending) for ending in endings], tools, len(prompt))
