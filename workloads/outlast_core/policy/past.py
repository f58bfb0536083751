"""What a head finds in the output when it starts."""

from dataclasses import dataclass, field

from outlast_api.training_spec import TrainingPhase
from outlast_core.output.experience import Experience, read_experience
from outlast_core.output.history import read_history
from outlast_core.output.log import CheckpointId, Rollback
from outlast_core.output.writer import RunWriter
from outlast_core.policy.spikes import BASELINE_STEPS, Step


@dataclass(frozen=True)
class Past:
    epoch: int = 1
    last_attempt: int = 0
    checkpoints: list[CheckpointId] = field(default_factory=list)
    rollback: Rollback | None = None
    experience: Experience = field(default_factory=Experience)
    steps: list[Step] = field(default_factory=list)
    """The latest of the history."""
    nodes_since: float | None = None
    """Since when the job has held nodes without a break."""
    skipped: list[TrainingPhase] = field(default_factory=list)
    """If a rewind has left no `rollback` to say so."""
    cut_epoch: int = 0
    """The last before the latest rewind or edit."""
    new_data_steps: list[int] = field(default_factory=list)
    """No loss is compared with one from before these, and no skip reaches back over one."""
    floors: list[int] = field(default_factory=list)
    """No rollback undoes a step before one of these: retention kept no spare that far back."""

    @property
    def highest_step(self) -> int:
        return self.steps[-1].step if self.steps else 0

    @property
    def all_skipped(self) -> list[TrainingPhase]:
        return self.rollback.skipped if self.rollback else self.skipped

    @property
    def first_snapshot_in_force(self) -> CheckpointId:
        """Any before it is superseded by a checkpoint, or void."""
        rollback = self.rollback
        after = (rollback.epoch, rollback.attempt + 1) if rollback else (0, 0)
        return max(
            [*self.checkpoints, CheckpointId(*after, 0), CheckpointId(self.cut_epoch + 1, 0, 0)]
        )


def read_past(writer: RunWriter, nodes_since: float | None) -> Past:
    log = writer.log
    rows = read_history(log.output, since=log.saved_step - 2 * BASELINE_STEPS)
    return Past(
        epoch=log.epoch,
        last_attempt=writer.last_attempt,
        checkpoints=list(log.checkpoints),
        rollback=log.rollback,
        experience=read_experience(log.output),
        steps=[Step(row["step"], row["loss"], row["gradNorm"]) for row in rows],
        nodes_since=nodes_since,
        skipped=log.skipped,
        cut_epoch=log.cuts[-1].epoch if log.cuts else 0,
        new_data_steps=[log.job.first_step, *log.job.training.new_data_steps()],
        floors=[log.job.first_step, *(step + 1 for step in log.returns)],
    )
