"""Tells a rank that waits for the others from one that they wait for."""

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.distributed import distributed_c10d


@dataclass
class _Exchange:
    has_begun: Callable[[], bool]
    has_ended: Callable[[], bool] = lambda: False


_EXCHANGES: deque[_Exchange] = deque()


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a collective or a transfer."""
    while _EXCHANGES and _EXCHANGES[0].has_ended():
        _EXCHANGES.popleft()
    _EXCHANGES.append(exchange := _Exchange(_this_point()))
    try:
        yield
    finally:
        exchange.has_ended = _this_point()


def waits_for_peers() -> bool:
    """Whether this rank is in a collective, a transfer or the forming of a group."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    files = {frame.f_code.co_filename for frame, _line in traceback.walk_stack(innermost)}
    return distributed_c10d.__file__ in files or any(
        exchange.has_begun() and not exchange.has_ended() for exchange in _EXCHANGES.copy()
    )


def _this_point() -> Callable[[], bool]:
    """Says whether the device has got this far. The host only queues a GPU's work."""
    if torch.cuda.is_initialized():
        event = torch.cuda.Event()
        event.record()
        return event.query
    return lambda: True
