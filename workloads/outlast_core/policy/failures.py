"""How many failures a job may have before it is the job's own fault."""

import math
from collections import Counter
from typing import Literal

Cause = Literal[
    "input",
    "damaged",  # a checkpoint or a snapshot
    "store",  # is down
    "link",  # a broken collective
    "peer",  # does not hand out a snapshot
    "crash",  # a killed process, or an error of its GPU
    "hang",
    "corrupt",  # a wrong result
    "notFinite",
    "memory",
    "error",  # an exception of the job's own
]

# Tries without progress. A damaged checkpoint and a store that is down cost none.
_TRIES: dict[Cause, int] = {
    "input": 1,
    "hang": 6,
    "memory": 6,
    "crash": 10,
    "link": 10,
    "corrupt": 10,
}
_OWN_ERRORS: tuple[Cause, ...] = ("error", "notFinite")
_DEFAULT_BACKOFF_LIMIT = 2
_FAILURES_OF_A_MACHINE = 3

# Node losses are free, unless the job itself brings its nodes down, as by filling their memory.
_NODE_LOSSES = 20
# Nodes that go together, as a rack does, are one loss.
_SAME_LOSS_SECONDS = 30.0
# If no node at all passes its self-test, the image is the likelier cause, as with too old a driver.
_ALL_UNFIT_SECONDS = 300.0


class FailureBudget:
    def __init__(self, backoff_limit: int | None = None) -> None:
        retries = _DEFAULT_BACKOFF_LIMIT if backoff_limit is None else backoff_limit
        self._tries = _TRIES | dict.fromkeys(_OWN_ERRORS, retries + 1)
        self.failures: Counter[Cause] = Counter()
        self._losses: list[float] = []
        self.reference_pairs = 0
        """The most of DPO's reference that has been stored."""
        self._highest_step = 0
        self._blamed: Counter[str] = Counter()
        self._all_unfit_since: float | None = None

    def note_fit_node(self) -> None:
        self._all_unfit_since = math.inf

    def exhausted_by_unfit_node(self, now: float) -> bool:
        if self._all_unfit_since is None:
            self._all_unfit_since = now
        return now - self._all_unfit_since >= _ALL_UNFIT_SECONDS

    def note_step(self, step: int) -> None:
        if step > self._highest_step:
            self.start_over(step)

    def note_reference(self, pairs: int) -> None:
        if pairs > self.reference_pairs:
            self.reference_pairs = pairs
            self.start_over(self._highest_step)

    def start_over(self, step: int) -> None:
        self._highest_step = step
        for record in self.failures, self._losses, self._blamed:
            record.clear()

    def note_checkpoint(self) -> None:
        self._losses.clear()

    def exhausted_by_node_loss(self, now: float) -> bool:
        if not self._losses or now - self._losses[-1] >= _SAME_LOSS_SECONDS:
            self._losses.append(now)
        return len(self._losses) >= _NODE_LOSSES

    def exhausted_by(self, cause: Cause, benched: bool) -> bool:
        """`benched`: a machine that keeps failing has just been set aside, which earns a try."""
        self.failures[cause] += 1
        if benched and self.failures[cause] >= _FAILURES_OF_A_MACHINE:
            return False
        return self.failures[cause] >= self._tries.get(cause, math.inf)

    def keeps_failing(self, machine: str) -> bool:
        self._blamed[machine] += 1
        return self._blamed[machine] >= _FAILURES_OF_A_MACHINE
