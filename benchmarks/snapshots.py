"""What a snapshot of 1 GB costs the training loop, and how fast one loads from a peer.

Pause: the engine trains, and saves to /dev/shm either itself or through `async_save`. The pause is
the time that the loop spends in starting a save, and in waiting for its copy before the next
optimizer step. Waits for an earlier save are left out, and so are each side's first saves.

Load: the engine's whole load phase from a server on loopback, beside `sendfile` and `recv_into` of
the same bytes on a bare socket.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from snapshots_load import report_loads
from snapshots_trial import CPU, Trial, make_job
from torch import Tensor
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse

from outlast_core.planning.resolved import ResolvedJob
from outlast_train.engine import loop
from outlast_train.parallel.stage import Stage
from outlast_train.state.snapshot import Snapshots

_WARM_UPS = 2
# Here, so that it holds in the writer's process too, which would report each save.
logging.disable(logging.INFO)
_THREAD, _PROCESS = AsyncCheckpointerType.THREAD, AsyncCheckpointerType.PROCESS
# The writer, and whether the stager is kept, shares its memory, and copies in the background.
# On a GPU, a kept stager pins its memory and does not block.
MODES = {
    "defaults": (_THREAD, False, False, False),
    "thread, kept stager": (_THREAD, True, False, False),
    "thread, kept background stager": (_THREAD, True, False, True),
    "process, kept shared stager": (_PROCESS, True, True, False),
    "process, kept shared background stager": (_PROCESS, True, True, True),
}


class AsyncSaves:
    """Takes the place of the engine's `Snapshots`."""

    def __init__(self, mode: str, stage: Stage, state: dict[str, Tensor], host: Trial) -> None:
        self._writer, kept, shared, background = MODES[mode]
        on_gpu = stage.device.type == "cuda"
        options = StagingOptions(on_gpu, shared, background, on_gpu)
        self._stager = DefaultStager(options) if kept else None
        self._state, self._folder = state, host.folder
        self._staged: Future[None] | None = None
        self._stored: Future[Any] | None = None

    @property
    def writing(self) -> bool:
        return self._stored is not None and not self._stored.done()

    def start(self, step: int, total_tokens: int, last: bool) -> None:
        if last:
            return
        response = dcp.async_save(
            self._state,
            checkpoint_id=self._folder / "checkpoint",
            async_checkpointer_type=self._writer,
            async_stager=self._stager,
        )
        if isinstance(response, AsyncSaveResponse):
            self._staged, self._stored = response.staging_completion, response.upload_completion
        else:
            self._stored = response

    def wait_for_copy(self) -> None:
        if self._staged:
            self._staged.result()

    def wait_until_done(self) -> None:
        if self._stored:
            self._stored.result()

    def close(self) -> None:
        if self._stager:
            self._stager.close()


class Timed:
    """Times what the loop spends in a saver, and has it save whenever it is free."""

    def __init__(self, trial: Trial, saves: int, saver: Callable[..., Any]) -> None:
        self._trial, self._saves, self._make = trial, saves, saver
        self.pauses: list[list[float]] = []
        """For each save, the seconds to start it and to wait for its copy."""
        self._copying = False

    def __call__(self, *arguments: Any) -> Timed:
        self._saver = self._make(*arguments)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._saver, name)

    def start(self, step: int, total_tokens: int, last: bool) -> None:
        began = time.perf_counter()
        self._saver.start(step, total_tokens, last)
        if not last:
            self.pauses.append([time.perf_counter() - began])
            self._copying = True
            self._trial.stop = len(self.pauses) == self._saves

    def wait_for_copy(self) -> None:
        began = time.perf_counter()
        self._saver.wait_for_copy()
        if self._copying:
            self.pauses[-1].append(time.perf_counter() - began)
        self._copying = False
        if self.pauses:
            # Outside the timing. It spares the steps that would pass until the next save.
            self._saver.wait_until_done()


def pauses(job: ResolvedJob, mode: str | None, options: Any) -> list[list[float]]:
    torch.set_num_threads(options.threads)
    # `async_save` needs gloo, and one rank needs no NCCL.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    device = CPU if options.gpu is None else torch.device("cuda", options.gpu)
    saves = _WARM_UPS + options.saves
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        trial = Trial(job, Path(folder), save=True, device=device)
        timed = Timed(trial, saves, partial(AsyncSaves, mode) if mode else Snapshots)
        with mock.patch.object(loop, "Snapshots", timed):
            trial.train()
    for writer in multiprocessing.active_children():
        writer.kill()
    return timed.pauses[_WARM_UPS:]


def report_pauses(job: ResolvedJob, options: Any, forks: Any) -> None:
    print("\n| Saver | Start, ms | Wait, ms | Pause, ms (range) | Outlast's share of it |")
    print("|---|---|---|---|---|")
    ours = None
    for mode in (None, *options.modes):
        with ProcessPoolExecutor(1, forks) as process:
            seconds = process.submit(pauses, job, mode, options).result()
        times = [1000 * sum(pause) for pause in seconds]
        start, wait = (1000 * median(part) for part in zip(*seconds, strict=True))
        ours = ours or median(times)
        print(
            f"| {f'async_save: {mode}' if mode else 'Outlast'} | {start:,.2f} | {wait:,.2f} "
            f"| {median(times):,.2f} ({min(times):,.2f} to {max(times):,.2f}) "
            f"| {ours / median(times):.2g} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["pause", "load"])
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    parser.add_argument("--saves", type=int, default=5, help="timed saves of each saver")
    parser.add_argument("--loads", type=int, default=3, help="timed loads in each layout")
    parser.add_argument("--length", type=int, default=192, help="tokens in a step")
    parser.add_argument("--gpu", type=int, help="its index, for the pause alone")
    parser.add_argument("--threads", type=int, default=1, help="that train")
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ["PYTHONWARNINGS"] = "ignore:Detected an existing checkpoint"
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["outlast_train.engine.loop", "outlast_runtime.piece_server"])
    job = make_job(options.length)
    print(
        f"torch {torch.__version__}, {options.threads} threads, "
        f"{12 * job.model.parameters / 1e9:.2f} GB of state, {options.length} tokens in a step"
    )
    if options.only != "load":
        report_pauses(job, options, forks)
    if options.only != "pause":
        report_loads(job, options.loads, forks)


if __name__ == "__main__":
    main()
