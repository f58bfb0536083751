"""Which of a record's fields ask, and the messages that they make together."""

from typing import Any

from outlast_core.data.chat.fields import (
    CONVERSATION_KEYS,
    DETAIL_KEYS,
    PROMPT_KEYS,
    QUESTION_KEYS,
    Fields,
    first,
    given,
)
from outlast_core.data.chat.leftovers import check_no_other_prompt
from outlast_core.data.chat.messages import (
    Message,
    history_of,
    holds_messages,
    is_transcript,
    message,
    messages_of,
    text_of,
    transcript_messages,
)

# With these, other prompts beside them are taken for copies.
_PARTNERS = (("instruction", "output"), ("prompt", "completion"), ("problem", "solution"))
# A shorter detail, such as `2`, may be in the prompt by chance.
_SHORTEST_COPY = 10


def prompt_key_of(fields: Fields) -> str | None:
    if key := first(fields, CONVERSATION_KEYS):
        return key
    match fields:
        # A wrapper such as `### Instruction: ...` often holds the reply too.
        case {"instruction": str(text), "prompt": str(wrapper)}:
            if text.strip() and text.strip() in wrapper:
                return "instruction"
    partnered = (keys[0] for keys in _PARTNERS if len(given(fields, keys)) == 2)
    return next(partnered, None) or first(fields, PROMPT_KEYS)


def whole_prompt(fields: Fields, key: str) -> list[Message]:
    """With the history, which follows a system message."""
    prompt = _prompt(fields, key)
    opening = prompt[:1] if prompt and prompt[0]["role"] == "system" else []
    turns = prompt[len(opening) :]
    history = [entry for entry in history_of(fields.take("history")) if entry not in opening]
    if turns[: len(history)] != history:
        prompt = opening + history + turns
    check_no_other_prompt(fields, prompt, key)
    return prompt


def is_open_transcript(value: Any) -> bool:
    return (
        isinstance(value, str)
        and value.rstrip().endswith("\n\nAssistant:")
        and is_transcript(value)
    )


def _prompt(fields: Fields, key: str) -> list[Message]:
    value = fields.take(key)
    if key in CONVERSATION_KEYS or holds_messages(value):
        return messages_of(value, key)
    if is_open_transcript(value):
        return transcript_messages(value.rstrip())[:-1]
    text = text_of(value, key)
    # An instruction is often the same in every record, and the question what it applies to.
    questions = given(fields, QUESTION_KEYS)[:1] if key == "instruction" else []
    is_assembled = key == "prompt" and bool(first(fields, ("instruction", *QUESTION_KEYS)))
    for other in (*questions, *given(fields, DETAIL_KEYS)):
        part = text_of(fields[other], other).strip()
        is_sure = is_assembled or other in questions or len(part) >= _SHORTEST_COPY
        is_held = part in text if is_sure else part in map(str.strip, [text, *text.splitlines()])
        if other != key and not (part and is_held):
            text = "\n".join(filter(None, [text, text_of(fields.take(other), other)]))
    return [message("user", text)]
