"""Lets torchtitan run without an accelerator. To be imported before any other part of it.

It asks its device for memory statistics, which `torch.cpu` does not keep.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torchtitan.tools import utils

from outlast_core.machine import free_memory_bytes


def _nothing(*_arguments: Any) -> None:
    """A CPU has no cache to empty and no statistics to reset."""


if not torch.cuda.is_available():
    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        set_device=torch.cpu.set_device,
        synchronize=torch.cpu.synchronize,
        current_device=lambda: 0,
        empty_cache=_nothing,
        reset_peak_memory_stats=_nothing,
        memory_stats=lambda _device: {},
        get_device_name=lambda _device: "cpu",
        get_device_properties=lambda _device: SimpleNamespace(total_memory=free_memory_bytes()),
    )
