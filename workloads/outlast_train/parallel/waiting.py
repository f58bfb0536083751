"""Tells a rank that waits for the others from one that they wait for."""

import json
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.distributed import distributed_c10d

_WAITING: set[CodeType] = set()


def waiting[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a function that waits for other ranks outside torch's own Python functions."""
    _WAITING.add(function.__code__)
    return function


def waits_for_peers() -> bool:
    """Whether this rank is in a collective, a transfer or the forming of a group."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    codes = {frame.f_code for frame, _line in traceback.walk_stack(innermost)}
    if any(code.co_filename == distributed_c10d.__file__ for code in codes):
        return True
    # The host only queues a GPU's work, so where it stands says nothing of where the GPU does.
    return _gpu_is_in_a_collective() if torch.cuda.is_initialized() else bool(codes & _WAITING)


def _gpu_is_in_a_collective() -> bool:
    dump = torch._C._distributed_c10d._dump_nccl_trace_json  # type: ignore[attr-defined]
    entries = json.loads(dump(includeCollectives=True, onlyActive=True)).get("entries", [])
    return any(entry["state"] == "started" for entry in entries)
