"""A prompt or reply that a layout does not use may only repeat what it does use."""

from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.embedded import messages_or_text
from outlast_core.data.chat.fields import CONVERSATION_KEYS, PROMPT_KEYS, REPLY_KEYS, Fields, given
from outlast_core.data.chat.messages import (
    Message,
    history_of,
    is_message,
    is_transcript,
    messages_of,
    transcript_messages,
)

_ASKING_KEYS = (*CONVERSATION_KEYS, *PROMPT_KEYS, "history")


def check_no_other_prompt(fields: Fields, messages: list[Message], source: str) -> None:
    """`source` is the key that gave `messages`."""
    for key in given(fields, _ASKING_KEYS):
        if key == source or (key == "prompt" and _is_formatted_copy(fields, messages)):
            continue
        used = "\n".join(entry["content"] for entry in messages)
        if not all(text in used for text in _texts(fields[key], key)):
            raise _both(source, key, "prompt")


def check_no_other_reply(fields: Fields, messages: list[Message], source: str) -> None:
    # These are what a worked reply was checked by.
    references = ("answer", "solution") if source in CONVERSATION_KEYS else ("answer",)
    replies = [entry["content"] for entry in messages if entry["role"] == "assistant"]

    def is_repeated(value: Any, key: str) -> bool:
        return all(any(text in reply for reply in replies) for text in _texts(value, key)[-1:])

    for key in given(fields, REPLY_KEYS):
        if key == source or key in references or is_repeated(fields[key], key):
            continue
        if not is_repeated(messages_or_text(fields[key], key), key):
            raise _both(source, key, "reply")


def check_no_unknown_prompt(fields: Fields) -> None:
    """Before a pair's prompt is guessed, and after its sides are taken."""
    for key, value in fields.items():
        if key not in fields.taken and _are_messages(messages_or_text(value, key)):
            raise InputError(
                f"it has no prompt, and {key!r:.60} holds messages that are not read; rename that "
                "field to prompt, or remove it"
            )


def _both(one: str, other: str, part: str) -> InputError:
    return InputError(f"both {one} and {other} could be the {part}, and they differ; remove one")


def _are_messages(value: Any) -> bool:
    if isinstance(value, str):
        return is_transcript(value)
    return any(map(is_message, value if isinstance(value, list) else [value]))


def _is_formatted_copy(fields: Fields, messages: list[Message]) -> bool:
    """Such as `### Instruction: ...`, which many files hold beside its parts."""
    asked = fields.get("instruction") or next(
        (entry["content"] for entry in messages if entry["role"] == "user"), None
    )
    copy = fields["prompt"]
    return bool(asked) and isinstance(copy, str) and str(asked).strip() in copy


def _texts(value: Any, key: str) -> list[str]:
    if key == "history":
        messages = history_of(value)
    elif _are_messages(value):
        messages = transcript_messages(value) if isinstance(value, str) else messages_of(value, key)
    else:
        return [str(part).strip() for part in (value if isinstance(value, list) else [value])]
    return [entry["content"].strip() for entry in messages]
