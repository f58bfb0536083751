"""The names that a record's fields may have."""

from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.embedded import embedded_list, messages_or_text
from outlast_core.data.chat.messages import is_missing

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("question", "query", "problem")
PROMPT_KEYS = ("prompt", "instruction", *QUESTION_KEYS, "input")
DETAIL_KEYS = ("input", "context")
REPLY_KEYS = ("completion", "output", "response", "answer", "solution")
PAIR_KEYS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
SYSTEM_KEYS = ("system", "system_prompt")
TOOL_KEYS = ("tools", "functions")
_SIDE_KEYS = tuple(key for pair in PAIR_KEYS for key in pair)
_LIST_KEYS = frozenset((*CONVERSATION_KEYS, *TOOL_KEYS, "history"))
_MESSAGE_KEYS = frozenset((*PROMPT_KEYS, *REPLY_KEYS, *_SIDE_KEYS))
KEYS = _LIST_KEYS | _MESSAGE_KEYS | {*DETAIL_KEYS, *SYSTEM_KEYS}

Fields = dict[str, Any]


def key_of(name: str) -> str:
    return name.strip().lower()


def fields_of(record: Any) -> Fields:
    """By key, and the same whichever file format held the record."""
    if not isinstance(record, dict):
        raise InputError('expected an object such as {"messages": [...]}')
    fields = {key_of(name): value for name, value in record.items()}
    for key in KEYS.intersection(fields) if len(fields) < len(record) else ():
        if sum(key_of(name) == key for name in record) > 1:
            raise InputError(f"two fields are named {key}; remove one")
    for key, value in fields.items():
        if not isinstance(value, str) or not value.strip():
            continue
        if key in _LIST_KEYS:
            fields[key] = embedded_list(value, key)
        # Beside another prompt, `input` is a text to work on, whatever it holds.
        elif key in _MESSAGE_KEYS and (key != "input" or first(fields, PROMPT_KEYS) == key):
            fields[key] = messages_or_text(value, key)
    return fields


def given(fields: Fields, keys: tuple[str, ...]) -> list[str]:
    """Those that have a value. A table has every column in every row."""
    return [k for k in keys if k in fields and not is_missing(fields[k]) and fields[k] != ""]


def first(fields: Fields, keys: tuple[str, ...]) -> str | None:
    return next(iter(given(fields, keys)), None)


def unread(names: list[str], is_pair: bool) -> list[str]:
    """The names of the fields that are no part of a sample."""
    keys = set(map(key_of, names))
    read = KEYS.difference(REPLY_KEYS if is_pair else _SIDE_KEYS)
    if keys.intersection(REPLY_KEYS) - {"answer"}:
        read -= {"answer"}
    return [name for name in names if name.strip() and key_of(name) not in read]
