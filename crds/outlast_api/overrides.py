"""`--set spec.a.b=VALUE`: changes one field of a resource before it is checked."""

import re
from typing import Any

from outlast_api.errors import InputError
from outlast_api.yaml_input import MAX_DEPTH, read_documents

_PATH = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[[0-9]+\])*")
_INDEX = re.compile(r"[0-9]{1,9}")


def apply_override(resource: dict[str, Any], override: str, is_job: bool = True) -> dict[str, Any]:
    """A changed copy. VALUE is YAML, `null` removes, and the index after the last appends."""
    path, equals, text = override.partition("=")
    path = path.strip()
    keys = re.findall(r"[^.\[\]]+", path)
    if not equals or not _PATH.fullmatch(path) or len(keys) > MAX_DEPTH:
        example = "spec.nodes.count=4 or spec.data.sources[0].uri=corpus"
        raise InputError(f"--set {override:.200}: expected PATH=VALUE, such as {example}")
    origin = f"--set {path}"
    if is_job and keys[0] not in ("apiVersion", "kind", "metadata", "spec"):
        raise InputError(f"{origin}: a path starts at the top; did you mean spec.{path}?")
    # Most often an unset shell variable, which should not quietly bring back a default.
    if not text.strip():
        raise InputError(f"{origin}: the value is empty; write null to remove the field")
    values = read_documents(text, origin)
    if len(values) > 1:
        raise InputError(f"{origin}: expected one value, not {len(values)} YAML documents")
    return dict(with_value(resource, keys, values[0] if values else None, origin))


def with_value(node: Any, keys: list[str], value: Any, origin: str) -> Any:
    """Copies what it changes, since a YAML alias may share it with another field."""
    if not keys:
        return value
    key, *rest = keys
    if node is None:
        if value is None:
            return None
        node = [] if _INDEX.fullmatch(key) else {}
    if isinstance(node, dict):
        child = with_value(node.get(key), rest, value, origin)
        changed = {**node, key: child}
        # A null that removes nothing stays, so that a misspelt name is still reported.
        if child is None and key in node:
            del changed[key]
        return changed
    if not isinstance(node, list):
        raise InputError(f"{origin}: {node!r:.80} is a single value, and has no field {key}")
    if not _INDEX.fullmatch(key) or int(key) > len(node):
        raise InputError(f"{origin}: expected a list index from 0 to {len(node)}, not {key}")
    index = int(key)
    child = with_value(node[index] if index < len(node) else None, rest, value, origin)
    return [*node[:index], *([] if child is None else [child]), *node[index + 1 :]]
