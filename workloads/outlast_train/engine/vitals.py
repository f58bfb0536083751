"""The signs of life and the pace by which a host finds hangs and stragglers, and the memory."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outlast_core.attempt import Vitals
from outlast_train.engine.timing import Laps
from outlast_train.model.decoder import FeedForward
from outlast_train.parallel.stage import Stage

_GAUGE_SECONDS = 1.0
_RESIDENT_UNIT = 1 if sys.platform == "darwin" else 1024


@contextmanager
def excused(vitals: Vitals, waits: bool = True) -> Iterator[None]:
    vitals.excused = waits
    try:
        yield
    finally:
        if waits:
            # First, or the host could take the time of the wait for a hang.
            vitals.ticks += 1
        vitals.excused = False


def watch_layers(stage: Stage, vitals: Vitals) -> None:
    def tick(_gradient: Tensor | None = None) -> None:
        vitals.ticks += 1

    def tick_now_and_in_backward(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        tick()
        if output.requires_grad:
            output.register_hook(tick)

    stopwatch = _Stopwatch(vitals, stage.device, blank_tokens=stage.layout.tp)
    for layer in stage.decoder.each_layer():
        layer.register_forward_hook(tick_now_and_in_backward)
        # Every collective lies outside these two, or in a hook of theirs that runs after ours.
        for block in (layer.attention, layer.feed_forward):
            block.register_forward_pre_hook(stopwatch.start)
            block.register_forward_hook(stopwatch.stop, prepend=True)


class MemoryGauge:
    """Reads at most once a second, since CUDA's allocator gives all its statistics or none."""

    def __init__(self, vitals: Vitals, device: torch.device) -> None:
        self._vitals, self._device, self._due = vitals, device, 0.0

    def read(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _GAUGE_SECONDS
            self._vitals.memory_bytes = self._peak_bytes()

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_reserved(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RESIDENT_UNIT


class _Stopwatch:
    """Counts a pass once the device has finished it, so it never waits for the device."""

    def __init__(self, vitals: Vitals, device: torch.device, blank_tokens: int) -> None:
        self._vitals, self._blank_tokens = vitals, blank_tokens
        self._started: Any = None
        self._passes = Laps[int](device)

    def start(self, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
        # Neither the filler of a replica with no rows nor a recomputation shows the pace.
        in_backward = torch._C._current_graph_task_id() >= 0
        counts = len(inputs[0]) > self._blank_tokens and not in_backward
        self._started = self._passes.now() if counts else None

    def stop(self, module: nn.Module, inputs: tuple[Any, ...], _output: Tensor) -> None:
        if self._started is not None:
            tokens = len(inputs[0]) if isinstance(module, FeedForward) else 0
            self._passes.add(tokens, self._started, self._passes.now())
        for tokens, seconds in self._passes.take_finished():
            self._vitals.busy_seconds += seconds
            self._vitals.work += tokens
