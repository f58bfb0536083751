"""A prompt or reply that a layout does not use may only repeat what it does use."""

from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.fields import CONVERSATION_KEYS, PROMPT_KEYS, REPLY_KEYS, Fields, given
from outlast_core.data.chat.messages import (
    Message,
    history_of,
    is_message,
    is_transcript,
    messages_of,
    transcript_messages,
)

_ASKING_KEYS = (*CONVERSATION_KEYS, *PROMPT_KEYS, "context", "history")
# Beside a worked reply, `answer` is the result to check it by.
_WHOLE_REPLY_KEYS = tuple(key for key in REPLY_KEYS if key != "answer")


def both(one: str, other: str, part: str) -> InputError:
    return InputError(f"both {one} and {other} could be the {part}, and they differ; remove one")


def check_no_other_prompt(fields: Fields, messages: list[Message], source: str) -> None:
    """`source` is the key that gave `messages`."""
    for key in given(fields, _ASKING_KEYS):
        if key == source or (key == "prompt" and _is_formatted_copy(fields, messages)):
            continue
        used = "\n".join(entry["content"] for entry in messages)
        if not all(text in used for text in _texts(fields[key], key)):
            raise both(source, key, "prompt")


def check_no_other_reply(fields: Fields, messages: list[Message], source: str) -> None:
    last = [entry["content"].strip() for entry in messages[-1:]]
    for key in given(fields, _WHOLE_REPLY_KEYS):
        if key != source and _texts(fields[key], key)[-1:] not in ([], [""], last):
            raise both(source, key, "reply")


def _is_formatted_copy(fields: Fields, messages: list[Message]) -> bool:
    """Such as `### Instruction: ...`, which many files hold beside its parts."""
    asked = fields.get("instruction") or next(
        (entry["content"] for entry in messages if entry["role"] == "user"), None
    )
    copy = fields["prompt"]
    return bool(asked) and isinstance(copy, str) and str(asked).strip() in copy


def _texts(value: Any, key: str) -> list[str]:
    parts = value if isinstance(value, list) else [value]
    if key == "history":
        messages = history_of(value)
    elif any(map(is_message, parts)):
        messages = messages_of(value, key)
    elif isinstance(value, str) and is_transcript(value):
        messages = transcript_messages(value)
    else:
        return [str(part).strip() for part in parts]
    return [entry["content"].strip() for entry in messages]
