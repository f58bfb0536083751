"""The signs of life and the pace by which a host finds hangs and stragglers."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outlast_core.attempt import Vitals
from outlast_train.model.decoder import FeedForward
from outlast_train.parallel.stage import Stage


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


class _HostEvent:
    """A moment on a CPU, with the methods of a CUDA event."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _HostEvent) -> float:
        return (end._seconds - self._seconds) * 1000


class _Stopwatch:
    """Counts a pass once the device has finished it, so it never waits for the device."""

    def __init__(self, vitals: Vitals, device: torch.device, blank_tokens: int) -> None:
        self._vitals, self._device, self._blank_tokens = vitals, device, blank_tokens
        self._started: Any = None
        self._passes: deque[tuple[Any, Any, int]] = deque()

    def start(self, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
        # Neither the filler of a replica with no rows nor a recomputation shows the pace.
        in_backward = torch._C._current_graph_task_id() >= 0
        counts = len(inputs[0]) > self._blank_tokens and not in_backward
        self._started = self._now() if counts else None

    def stop(self, module: nn.Module, inputs: tuple[Any, ...], _output: Tensor) -> None:
        if self._started is not None:
            tokens = len(inputs[0]) if isinstance(module, FeedForward) else 0
            self._passes.append((self._started, self._now(), tokens))
        while self._passes and self._passes[0][1].query():
            start, end, tokens = self._passes.popleft()
            self._vitals.busy_seconds += start.elapsed_time(end) / 1000
            self._vitals.work += tokens

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return _HostEvent()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
