"""Messages and lists that are stored in a string, as JSON or as Python prints them."""

import ast
import json
import re
import warnings
from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.messages import CONTENT_KEYS, is_message

_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*["'](\w+)["']\s*:""")
_FIRST_KEYS = ("role", "content", "from", "value")
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+(?=\{)""")


def embedded_list(text: str, key: str) -> Any:
    try:
        try:
            return json.loads(text)
        except ValueError:
            return _python_literal(text)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        raise InputError(f"{key} is not JSON: {text!r:.60}; write it as JSON") from None


def messages_or_text(text: Any, key: str, may_be_request: bool = False) -> Any:
    """Other JSON is text, since a model may be taught to read or write it.

    A request is OpenAI's `{"messages": [...]}`.
    """
    start = _OBJECTS.match(text) if isinstance(text, str) else None
    if not (start and _ROLE.search(text)):
        return text
    try:
        value = embedded_list(text, key)
    except InputError:
        if start[1] not in _FIRST_KEYS and not (may_be_request and start[1] == "messages"):
            return text
        raise InputError(
            f"{key} starts as messages do, and is not JSON: {text!r:.60}; repair it, or if it is "
            "text, make it the content of a message"
        ) from None
    listed = [value] if isinstance(value, dict) else value
    if may_be_request and isinstance(value, dict):
        listed = value.get("messages", listed)
    return value if isinstance(listed, list) and any(map(_has_content, listed)) else text


def _has_content(entry: Any) -> bool:
    return is_message(entry) and not entry.keys().isdisjoint(CONTENT_KEYS)


def _python_literal(text: str) -> Any:
    """As pandas writes a list, or `datasets` does, with no commas between its objects."""
    text = _STRING_OR_GAP.sub(lambda found: found[1] or "},", text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text.strip())
