"""Runs tasks on this machine's cores. A task reads and writes files, and returns little."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Protocol

from outlast_api.errors import OutlastError


class Workers(Protocol):
    @property
    def local_cores(self) -> int | None:
        """None on a cluster."""

    def run[T](self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Each task's number and result, as they finish."""

    def close(self) -> None: ...


class LocalWorkers:
    """Plain processes start within a second and open no port, and Ray does neither."""

    def __init__(self, count: int) -> None:
        self.local_cores = count
        self._pool: ProcessPoolExecutor | None = None

    def run[T](self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        if self.local_cores == 1 or len(tasks) <= 1:
            yield from enumerate(task() for task in tasks)
            return
        if not self._pool:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["outlast_corpus.pipeline.build"])
            self._pool = ProcessPoolExecutor(self.local_cores, context, _follow_parent)
        try:
            numbers = {self._pool.submit(task): number for number, task in enumerate(tasks)}
            for future in as_completed(numbers):
                yield numbers[future], future.result()
        except BaseException as error:
            self._pool.kill_workers()
            self._pool = None
            if isinstance(error, BrokenProcessPool):
                raise OutlastError(
                    "a worker was killed, perhaps for lack of memory; run the command again to "
                    "go on, with fewer --workers if it recurs"
                ) from None
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
