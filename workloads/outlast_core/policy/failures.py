"""How many failures a job may have before it is the job's own fault."""

from collections import Counter
from typing import Literal

Cause = Literal["input", "damaged", "store", "link", "crash", "error"]
"""Why a rank failed: wrong input, a damaged checkpoint, a store that is down, a broken
collective, a killed process, or an exception of the job's own."""

# Tries without a new highest step. A damaged checkpoint and a store that is down cost none.
_TRIES: dict[Cause, int] = {"input": 1, "error": 3, "crash": 10, "link": 10}


# Node losses are free, unless the job itself brings its nodes down, as by filling their memory.
_NODE_LOSSES = 20
# Nodes that go together, as a rack does, are one loss.
_SAME_LOSS_SECONDS = 30.0


class FailureBudget:
    def __init__(self) -> None:
        self._losses: list[float] = []
        self._highest_step = 0
        self._failures: Counter[Cause] = Counter()

    def note_step(self, step: int) -> None:
        if step > self._highest_step:
            self._highest_step = step
            self._failures.clear()
            self._losses.clear()

    def note_checkpoint(self) -> None:
        self._losses.clear()

    def exhausted_by_node_loss(self, now: float) -> bool:
        if not self._losses or now - self._losses[-1] >= _SAME_LOSS_SECONDS:
            self._losses.append(now)
        return len(self._losses) >= _NODE_LOSSES

    def exhausted_by(self, cause: Cause) -> bool:
        self._failures[cause] += 1
        return cause in _TRIES and self._failures[cause] >= _TRIES[cause]
