"""All that a report reads from one output."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from outlast_api.errors import InputError
from outlast_core.output.checks import check_is_output
from outlast_core.output.experience import Experience, read_experience
from outlast_core.output.history import in_force, read_history
from outlast_core.output.log import Claim, Rollback, RunLog
from outlast_observability.report.notices import Notice, read_said
from outlast_observability.report.steps import Steps, attempts_in, read_steps


@dataclass(frozen=True)
class Run:
    log: RunLog
    taken: Steps
    """By all attempts."""
    notices: list[Notice]
    job_name: str | None
    experience: Experience

    @cached_property
    def kept(self) -> NDArray[np.bool]:
        """Which of `taken` are in force."""
        marks = np.zeros(len(self.taken), bool)
        marks[in_force(self.taken["step"].tolist())] = True
        return marks

    @cached_property
    def steps(self) -> Steps:
        return self.taken[self.kept]

    @cached_property
    def bits_by_source(self) -> tuple[int, dict[str, float]] | None:
        """The latest step that measured bits per byte, and those of each validation source."""
        measured = self.steps["step"][~np.isnan(self.steps["validation_bits_per_byte"])]
        for step in measured[-1:].tolist():
            for row in read_history(self.log.output, since=step):
                if row["step"] == step and (bits := row.get("validationBitsPerByteBySource")):
                    return step, bits
        return None

    @cached_property
    def rolled_back(self) -> NDArray[np.bool]:
        """Which of `taken` a rollback has voided, and a later attempt has left behind."""
        marks = np.zeros(len(self.taken), bool)
        for _, entry in self.log.events(Rollback):
            ours = (self.taken["epoch"] == entry.epoch) & (self.taken["attempt"] == entry.attempt)
            marks |= ours & (self.taken["step"] >= entry.from_step)
        return marks & ~self.kept

    @cached_property
    def attempts(self) -> list[slice]:
        """Of `taken`. One that took no step leaves no trace there."""
        return attempts_in(self.taken)

    @property
    def ending(self) -> Notice | None:
        """The last word of the newest head."""
        claimed = max(self.log.times(Claim), default=0.0)
        endings = (each for each in reversed(self.notices) if each.ending)
        return next((each for each in endings if each.time >= claimed), None)


def read_run(output: str) -> Run:
    check_is_output(output)
    # A running job goes on meanwhile. In this order, whatever explains a step is read after it.
    taken = read_steps(output)
    log = RunLog(output, field="", whole=True)
    if not log.creation:
        raise InputError(f"{output} is not a job's output: its log/ describes no job")
    if log.finished:
        # It may have finished just now.
        taken = taken if _reaches(taken, log.job.training.steps) else read_steps(output)
    for cut in log.cuts:
        # Until the job takes a step again, nothing else shows that these no longer count.
        if len(taken) and taken["epoch"][-1] <= cut.epoch:
            taken = taken[taken["step"] <= cut.step]
    return Run(log, taken, *read_said(output), read_experience(output))


def _reaches(taken: Steps, step: int) -> bool:
    return bool(len(taken) and taken["step"][-1] == step)
