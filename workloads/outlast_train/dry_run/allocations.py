"""Counts the bytes of the tensors that are alive."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from outlast_train.dry_run.operations import Shortcuts


class Allocations(TorchDispatchMode):
    """Of the storages that operations return while it is on."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and hiding from the compiler would slow every operation."""
        return False

    def __init__(self) -> None:
        super().__init__()
        self._shortcuts = Shortcuts()
        self.alive = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._watchers: dict[int, weakref.ref[UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            # It comes back here with its local tensors.
            return NotImplemented
        if func.is_view:
            return func(*args, **kwargs or {})
        result = self._shortcuts.run(func, args, kwargs or {})
        for each in result if isinstance(result, tuple | list) else (result,):
            if isinstance(each, Tensor) and each.layout == torch.strided:
                self.count(each.untyped_storage())
        return result

    def reset_peak(self) -> None:
        gc.collect()
        self.peak = self.alive

    def count(self, storage: UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._watchers:
            self._watchers[key] = weakref.ref(storage, partial(self._forget, key))
        self.alive += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.alive)

    def _forget(self, key: int, _watcher: object) -> None:
        self.alive -= self._sizes.pop(key)
        del self._watchers[key]


@contextmanager
def counting_allocations() -> Iterator[Allocations]:
    allocations, resize = Allocations(), UntypedStorage.resize_

    # FSDP frees and restores gathered weights this way, which is no operation on a tensor.
    def counted_resize(storage: UntypedStorage, size: int) -> UntypedStorage:
        resize(storage, size)
        allocations.count(storage)
        return storage

    with patch.object(UntypedStorage, "resize_", counted_resize), allocations:
        yield allocations
