"""One fault in one run, and the time that it costs. The same for every arm."""

import contextlib
import ctypes
import os
import signal
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import psutil

from outlast_api.model_spec import PresetName

NODES = 3
LEARNING_RATE = 1e-4
TEXT = Path(sysconfig.get_path("stdlib")) / "email"
FAULTS = {"killed": signal.SIGKILL, "silent": signal.SIGSTOP}

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 900
_WARM_UP_STEPS = 3
_STEPS_AFTER = 4

Step = dict[str, Any]
"""Has at least `step`, `nodes`, and the Unix `time` of its end."""
Figures = dict[str, Any]


@dataclass(frozen=True)
class Size:
    preset: PresetName
    rows: int
    length: int
    steady_steps: int
    """Taken before the fault."""


SIZES = {"small": Size("tiny", 12, 128, 15), "large": Size("medium", 6, 32, 8)}


class Run(Protocol):
    cycle_seconds: float
    """The period of a slow timer that bears on the time lost."""

    def steps(self) -> list[Step]:
        """Every step finished so far, in order of time, with those that were taken again."""

    def node(self, index: int) -> psutil.Process:
        """The root of a node's process tree."""

    def phases(self, fault_time: float) -> Figures:
        """Where the time since the fault went."""


def wait_for[T](condition: Callable[[], T | None], what: str, period: float = 0.5) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(period)
    return result


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder for one run. Leaving ends every descendant of this process, orphans included."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # Not below TMPDIR, which can be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="recovery-", dir="/tmp") as folder:
        try:
            yield Path(folder)
        finally:
            while family := psutil.Process().children(recursive=True):
                signal_all(family, signal.SIGKILL)
                psutil.wait_procs(family, timeout=1)


class OtherLoad:
    """How many cores the rest of the machine has used since this was made."""

    def __init__(self) -> None:
        self._start, self._used = time.monotonic(), self._cpu_seconds()

    def cores(self) -> float:
        return max(0.0, self._cpu_seconds() - self._used) / (time.monotonic() - self._start)

    @staticmethod
    def _cpu_seconds() -> float:
        ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
        others = (p for p in psutil.process_iter(["cpu_times"]) if p.pid not in ours)
        return float(sum(sum(p.info["cpu_times"][:4]) for p in others if p.info["cpu_times"]))


def usual_step(steps: list[Step]) -> float:
    return float(median(last["time"] - first["time"] for first, last in pairwise(steps)))


def steady_steps(run: Run, count: int) -> list[Step]:
    def enough() -> list[Step] | None:
        steps = [step for step in run.steps() if step["nodes"] == NODES][_WARM_UP_STEPS:]
        return steps if len(steps) >= count else None

    return wait_for(enough, f"{count} steps on {NODES} nodes")


def measure(run: Run, size: Size, fault: str, victim: int, moment: float) -> Figures:
    """`moment`, from 0 to 1, places the fault within the run's steps and timers."""
    normal = usual_step(steady_steps(run, size.steady_steps))
    root = run.node(victim)
    tree = [root, *root.children(recursive=True)]
    load = OtherLoad()
    time.sleep(moment * max(run.cycle_seconds, 3 * normal, 2))
    fault_time = time.time()
    signal_all(tree, FAULTS[fault])

    def recovered() -> tuple[int, list[Step]] | None:
        steps = run.steps()
        # A step that was all but done at the fault still counts as one before it.
        highest = max(step["step"] for step in steps if step["nodes"] == NODES)
        after = [step for step in steps if step["nodes"] < NODES and step["time"] > fault_time]
        done = len(after) >= _STEPS_AFTER and after[-1]["step"] > highest
        return (highest, after) if done else None

    highest, after = wait_for(recovered, "a step higher than any before")
    end = next(step["time"] for step in after if step["step"] > highest)
    figures = run.phases(fault_time) | {
        "lost": end - fault_time - normal,
        "repeated": highest + 1 - after[0]["step"],
        "repeating": end - after[0]["time"],
        "step": normal,
        "step_after": usual_step(after),
        "other_load": load.cores(),
    }
    signal_all(tree, signal.SIGKILL)
    return figures
