"""Runs operations on fake tensors quickly. torch works many of their shapes out in Python."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_TO_DENSE, _ADD_TO = torch.ops.aten._to_dense.default, torch.ops.aten.add_.Tensor
_Form = tuple[torch.Size, tuple[int, ...], torch.dtype]


class Shortcuts:
    """A step repeats a few operations on a few shapes thousands of times, and each runs once."""

    def __init__(self) -> None:
        self._results: dict[tuple[Any, ...], _Form | None] = {}

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The meta device lacks these two, which a lone replica's sparse embedding gradient needs.
        if operation is _TO_DENSE:
            return torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        if operation is _ADD_TO and isinstance(args[1], Tensor) and args[1].is_sparse:
            return args[0]
        first = args[0][0] if args and isinstance(args[0], list) and args[0] else None
        first = args[0] if args and first is None else first
        if not (isinstance(first, Tensor) and first.is_meta and _is_plain(operation)):
            return operation(*args, **kwargs)
        key = operation, _described(args), _described([*kwargs.items()])
        if key not in self._results:
            return self._run_and_note(key, operation, args, kwargs)
        if form := self._results[key]:
            return torch.empty_strided(form[0], form[1], dtype=form[2], device=first.device)
        return kwargs.get("out", args[0]) if operation._schema.returns else None

    def _run_and_note(
        self, key: tuple[Any, ...], operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = operation(*args, **kwargs)
        if operation._schema.is_mutable:
            self._results[key] = None
        elif isinstance(result, Tensor) and result.is_meta and not result.is_sparse:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


@cache
def _is_plain(operation: Any) -> bool:
    """Whether it either makes one new tensor, or only writes values into a given one."""
    reshapes = torch.Tag.inplace_view in operation.tags or "_unsafe_view" in operation.name()
    return len(operation._schema.returns) <= 1 and not reshapes and operation.namespace != "c10d"


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    # With the type, since 1 and 1.0 are equal and may give different results.
    return (
        tuple(map(_described, value)) if isinstance(value, list | tuple) else (value, type(value))
    )
