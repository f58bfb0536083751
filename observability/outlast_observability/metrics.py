"""The one table of a job's metrics."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from outlast_api.schema import Record

CONTENT_TYPE = CONTENT_TYPE_LATEST
_LABELS = {
    "attempt_phase_seconds": "phase",
    "lost_seconds_total": "cause",
    "dropped_records": "reason",
    "cut_records": "reason",
}


class Readings(Record):
    """Each field is the metric `outlast_<name>`, which is absent while the field is None."""

    step: int
    """The last finished step."""
    nodes: int
    """Nodes that train now."""
    loss: float | None
    """Training loss of the last step, in nats for each target token, or for DPO each pair."""
    validation_loss: float | None
    """The latest validation loss."""
    gradient_norm: float | None
    """Global gradient norm of the last step, before clipping."""
    learning_rate: float | None
    """Learning rate of the last step."""
    tokens_per_second: float | None
    """Throughput over the last ten steps, and 0 between attempts."""
    checkpoint_step: int | None
    """The step of the newest checkpoint."""
    checkpoint_age_seconds: float | None
    """Time since the newest checkpoint was committed, or else since the first step."""
    reward_margin: float | None = None
    """For DPO, the last step's mean reward of a chosen reply less that of the rejected one."""
    reward_accuracy: float | None = None
    """For DPO, the share of the last step's pairs whose chosen reply has the higher reward."""
    validation_reward_margin: float | None = None
    """The latest reward margin on the validation data."""
    validation_reward_accuracy: float | None = None
    """The latest reward accuracy on the validation data."""
    dropped_records: dict[str, int] = {}
    """Records of a fine-tuning job's data that give no sample."""
    cut_records: dict[str, int] = {}
    """Those cut by the sequence length or the template."""
    spare_nodes: int | None = None
    """Nodes that are ready and do not train."""
    attempt: int | None = None
    """The number of the latest attempt."""
    attempt_start_time_seconds: float | None = None
    """The Unix time at which it was launched."""
    attempt_start_step: int | None = None
    """The step that it started from."""
    attempt_phase_seconds: dict[str, float] = {}
    """What it took to form its groups, to load, and to take its first step."""
    snapshot_step: int | None = None
    """The step of the newest snapshot that peers have copied."""
    snapshot_cost_seconds: float | None = None
    """What a snapshot and its copy take from training."""
    snapshot_interval_seconds: float | None = None
    """The tuned time between two snapshots."""
    checkpoint_cost_seconds: float | None = None
    """What a checkpoint takes from training."""
    checkpoint_interval_seconds: float | None = None
    """The tuned time between two checkpoints."""
    mean_time_to_failure_seconds: float | None = None
    """The estimate for the nodes that train now."""
    saves_behind: bool | None = None
    """1 while checkpoints do not keep up."""
    goodput_ratio: float | None = None
    """The share of the job's time that went into new steps."""
    lost_seconds_total: dict[str, float] = {}
    """The rest of its time."""
    repeated_steps_total: int | None = None
    """Steps that were taken again."""

    def collect(self) -> Iterator[Metric]:
        for name, value in self:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            description = Readings.model_fields[name].description or ""
            if isinstance(value, dict):
                family = kind(f"outlast_{name}", description, labels=[_LABELS[name]])
                for label, number in value.items():
                    family.add_metric([label], number)
                yield family
            elif value is not None:
                yield kind(f"outlast_{name}", description, value=value)


def render(readings: Readings) -> bytes:
    return generate_latest(readings)
