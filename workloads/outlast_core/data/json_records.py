"""The records in JSON lines or in one JSON array, in the memory of the largest."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

from outlast_api.errors import InputError
from outlast_core.data.unpacking import NOT_TEXT, NOT_UTF8, decoded

_BLOCK = 2**20
# An error this near the end of what has been read may be only a word that is not yet whole.
_LONGEST_WORD = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def json_records(uri: str, file: IO[bytes], limit: int) -> Iterator[tuple[str, Any]]:
    """Each record after its place, such as `a.jsonl, line 3`. One may have `limit` characters.

    JSON lines are often named .json, so the first character tells them from an array.
    """
    with decoded(uri, file) as text:
        line = 1
        while (first := text.read(1)).isspace() or first == "\ufeff":
            line += first == "\n"
        if first == "[":
            yield from _Array(uri, text, line, limit).items()
            return
        content = first + text.readline(limit)
        while content:
            if len(content) > limit:
                raise _too_long(uri, line, limit)
            # Files that were joined with `cat` keep their byte-order marks.
            content = content.lstrip("\ufeff").rstrip("\n")
            if content and not content.isspace():
                yield f"{uri}, line {line}", parse_line(uri, line, content)
            content, line = text.readline(limit + 1), line + 1


def parse_line(uri: str, line: int, content: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _not_json(uri, line, 0, error) from None


class _Array:
    """A window on an array's text, which moves on as its items are taken."""

    def __init__(self, uri: str, text: IO[str], line: int, limit: int) -> None:
        self._uri = uri
        self._text = text
        self._limit = limit
        self._window, self._at = "", 0
        # The window's start: its line, and the characters before it in that line.
        self._line, self._indent = line, 1

    def items(self) -> Iterator[tuple[str, Any]]:
        if self._next_character() != "]":
            for item in count(1):
                yield f"{self._uri}, item {item}", self._value()
                if self._next_character() != ",":
                    break
                self._at += 1
        if self._next_character() != "]":
            raise self._wrong("Expecting ',' delimiter")
        self._at += 1
        if self._next_character():
            raise self._wrong("Extra data")

    def _next_character(self) -> str:
        """The next that is not white space, if any."""
        while True:
            space = _SPACE.match(self._window, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def _value(self) -> Any:
        self._next_character()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated string")
                if is_open or error.pos >= len(self._window) - _LONGEST_WORD:
                    self._check_size(len(self._window))
                    if self._read_more():
                        continue
                raise _not_json(self._uri, self._line, self._indent, error) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(self._uri, self._current_line(), 0, error) from None
            self._check_size(end)
            self._at = end
            return value

    def _read_more(self) -> bool:
        block = self._text.read(max(_BLOCK, len(self._window) - self._at))
        if block:
            line_end = self._window.rfind("\n", 0, self._at)
            self._indent = self._at - line_end - 1 + (self._indent if line_end < 0 else 0)
            self._line = self._current_line()
            self._window, self._at = self._window[self._at :] + block, 0
        return bool(block)

    def _current_line(self) -> int:
        return self._line + self._window.count("\n", 0, self._at)

    def _check_size(self, end: int) -> None:
        if end - self._at > self._limit:
            raise _too_long(self._uri, self._current_line(), self._limit)

    def _wrong(self, message: str) -> InputError:
        error = json.JSONDecodeError(message, self._window, self._at)
        return _not_json(self._uri, self._line, self._indent, error)


def _too_long(uri: str, line: int, limit: int) -> InputError:
    return InputError(
        f"{uri}, line {line}: one JSON value has more than {limit:,} characters; write one "
        "record on each line"
    )


def _not_json(uri: str, line: int, indent: int, error: Exception) -> InputError:
    """`line` and `indent` say where the text that was parsed starts."""
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{uri}, line {line}: cannot be read as JSON ({error})")
    place = f"{uri}, line {line + error.lineno - 1}"
    if NOT_TEXT.search(error.doc, 0, error.pos + 2):
        return InputError(f"{place}: {NOT_UTF8}")
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return InputError(
        f"{place}, column {error.colno + (indent if error.lineno == 1 else 0)}: not valid JSON "
        f"({error.msg.removesuffix(' at')}{found and f' at {found!r}'}); write one whole object on "
        "each line, or one array of objects"
    )
