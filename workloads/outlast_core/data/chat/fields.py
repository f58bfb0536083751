"""The names that a record's fields may have."""

from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.embedded import embedded_list, messages_or_text
from outlast_core.data.chat.messages import is_missing

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("question", "query", "problem")
DETAIL_KEYS = ("input", "context")
PROMPT_KEYS = ("prompt", "instruction", *QUESTION_KEYS, *DETAIL_KEYS)
REPLY_KEYS = ("completion", "output", "response", "solution", "answer")
PAIR_KEYS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
SYSTEM_KEYS = ("system", "system_prompt")
TOOL_KEYS = ("tools", "functions")
_SIDE_KEYS = tuple(key for pair in PAIR_KEYS for key in pair)
_LIST_KEYS = frozenset((*CONVERSATION_KEYS, *TOOL_KEYS, "history"))
KEYS = _LIST_KEYS | {*PROMPT_KEYS, *REPLY_KEYS, *_SIDE_KEYS, *SYSTEM_KEYS}


class Fields(dict[str, Any]):
    """A record's values by key. Those that go into its sample are taken, not just looked at."""

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__((key_of(name), value) for name, value in record.items())
        self.taken: set[str] = set()

    def take(self, key: str) -> Any:
        self.taken.add(key)
        return self.get(key)


def key_of(name: str) -> str:
    return name.strip().lower()


def fields_of(record: Any) -> Fields:
    """By key, and the same whichever file format held the record."""
    if not isinstance(record, dict):
        raise InputError('expected an object such as {"messages": [...]}')
    fields = Fields(record)
    for key in KEYS.intersection(fields) if len(fields) < len(record) else ():
        if sum(key_of(name) == key for name in record) > 1:
            raise InputError(f"two fields are named {key}; remove one")
    for key, value in fields.items():
        if not isinstance(value, str) or not value.strip():
            continue
        if key in _LIST_KEYS:
            fields[key] = embedded_list(value, key)
        # Beside another prompt, a detail is a text to work on, whatever it holds.
        elif key in PROMPT_KEYS and (key not in DETAIL_KEYS or first(fields, PROMPT_KEYS) == key):
            fields[key] = messages_or_text(value, key)
    return fields


def given(fields: Fields, keys: tuple[str, ...]) -> list[str]:
    """Those that have a value. A table has every column in every row."""
    return [key for key in keys if key in fields and has_value(fields[key])]


def has_value(value: Any) -> bool:
    return not is_missing(value) and value != ""


def first(fields: Fields, keys: tuple[str, ...]) -> str | None:
    return next(iter(given(fields, keys)), None)
