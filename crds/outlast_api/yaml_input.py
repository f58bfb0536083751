"""Reads YAML and JSON that a user wrote, within limits."""

from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import ReaderError

from outlast_api.errors import InputError

MAX_VALUES = 50_000
MAX_DEPTH = 64


class _Constructor(SafeConstructor):
    def construct_text(self, node: ScalarNode) -> str:
        # JSON writes a character past U+FFFF as two escapes, which ruamel leaves apart.
        return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_text)
# A date stays text, as it does in Kubernetes.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_text)


def read_documents(content: bytes | str, origin: str) -> list[Any]:
    """The documents that are not empty. Errors start with `origin` and the line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        _check_size(content, origin)
        return [document for document in yaml.load_all(content) if document is not None]
    except MarkedYAMLError as error:
        raise InputError(_describe(error, origin)) from None
    except ReaderError as error:
        problem = f"cannot be read as text at position {error.position} ({error.reason})"
        raise InputError(f"{origin}: {problem}; save it as UTF-8") from None
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        # What ruamel raises for a value that its tag does not fit, or an unknown YAML version.
        raise InputError(f"{origin}: a value cannot be read: {error!s:.200}") from None


def _describe(error: MarkedYAMLError, origin: str) -> str:
    line = (error.problem_mark or error.context_mark).line + 1
    if isinstance(error, DuplicateKeyError):
        return f"{origin}, line {line}: {error.problem.partition(' with value')[0]}; remove one"
    message = f"{origin}, line {line}: {error.problem}"
    if "character '\\t'" in message:
        return f"{message}; YAML is indented with spaces, not tabs"
    if error.context_mark and error.context_mark.line + 1 != line:
        return f"{message} ({error.context} that starts on line {error.context_mark.line + 1})"
    return message


@dataclass
class _Collection:
    anchor: str | None
    values_before: int


def _check_size(content: bytes | str, origin: str) -> None:
    """Counts values as if every alias were written out, without building any."""
    values = 0
    anchored: dict[str | None, int] = {}
    unfinished: list[_Collection] = []
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, events.CollectionStartEvent):
            unfinished.append(_Collection(event.anchor, values))
            # An alias inside its own anchor would never end.
            anchored[event.anchor] = MAX_VALUES
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            collection = unfinished.pop()
            anchored[collection.anchor] = values - collection.values_before
        elif isinstance(event, events.AliasEvent):
            values += anchored.get(event.anchor, 1)
        else:
            values += 1
        if values > MAX_VALUES or len(unfinished) > MAX_DEPTH:
            raise InputError(
                f"{origin}, line {event.start_mark.line + 1}: too large; the limits are "
                f"{MAX_VALUES:,} values, with aliases written out, and {MAX_DEPTH} levels"
            )
