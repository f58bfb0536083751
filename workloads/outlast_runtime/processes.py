"""Child processes that never outlive their parent."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NoReturn

import psutil

_TIED = "OUTLAST_TIED_TO_PARENT"
_MOST_THREADS = 512

log = logging.getLogger("outlast")

last_duties: list[Callable[[], None]] = []
"""What `exit_with_descendants` still does, since it skips `atexit`."""


def spawn(
    module: str, environment: Mapping[str, str], output: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Runs a module that calls `when_orphaned`. A terminal's Ctrl-C does not reach it."""
    return subprocess.Popen(
        # -P: a file in the user's working folder must not shadow a library.
        [sys.executable, "-P", "-m", module],
        env={**os.environ, **environment, _TIED: "1", "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def when_orphaned(react: Callable[[], object]) -> None:
    """Calls `react` in a thread once the process that spawned this one is gone."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        react()

    if os.environ.pop(_TIED, None):
        threading.Thread(target=watch, daemon=True).start()


def run_service(serve: Callable[[], Awaitable[None]], on_termination: Callable[[], None]) -> None:
    """Runs `serve` and exits. SIGTERM, SIGINT and the parent's death call `on_termination`."""

    async def main() -> None:
        loop = asyncio.get_running_loop()
        # Calls that are stuck on a store or a dead peer must not keep others from starting.
        loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, on_termination)
        when_orphaned(lambda: loop.call_soon_threadsafe(on_termination))
        try:
            await serve()
        except Exception:
            log.exception("cannot go on")
            exit_with_descendants(1)
        exit_with_descendants(0)

    asyncio.run(main())


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kills a child with all of its descendants, which may have sessions of their own."""
    if process.poll() is None:
        family = _descendants(process.pid)
        process.kill()
        _kill_all(family)
    process.wait()
    if process.stdin:
        process.stdin.close()


def terminate(children: Sequence[subprocess.Popen[bytes]], patience: float) -> None:
    """Asks them all to exit, and waits that many seconds at most."""
    deadline = time.monotonic() + patience
    for child in children:
        child.terminate()
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))


def exit_with_descendants(status: int) -> NoReturn:
    """Exits at once, without waiting for threads that are blocked on a store."""
    _kill_all(_descendants(os.getpid()))
    logging.shutdown()
    for duty in last_duties:
        duty()
    os._exit(status)


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return list(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return []


def _kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
