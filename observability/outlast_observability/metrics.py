"""The one table of metrics. `make generate` writes docs/metrics.md from it.

Each field is a metric, which is absent while the field is None. It is a counter if its name ends
in `_total`, and else a gauge. A mapping has a series for each key, under the labels of its `By`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from outlast_api.schema import Record

JOB_LABELS = ("job_namespace", "job_kind", "job_name")
"""On every series of a job. Prometheus keeps `job` for itself."""
RECENT_STEPS = 10
PEAK_SECONDS = 120.0


class By:
    def __init__(self, *labels: str) -> None:
        self.labels = labels


Series = Mapping[Any, float]
"""By one label's value, or by a tuple of several."""
ByNode = Annotated[Series, By("worker", "machine")]


class Readings(Record):
    prefix: ClassVar[str] = "outlast_"


class Learning(Readings):
    """Learning"""

    step: int
    """The last finished step."""
    final_step: int | None = None
    """The step with which the job ends."""
    trained_tokens: int | None = None
    """Targets up to the last finished step. It falls when steps are undone."""
    loss: float | None = None
    """Training loss of the last step, in nats for each target token, or for DPO each pair."""
    peak_loss: float | None = None
    """The highest of the steps of the last two minutes, or else that of the last step."""
    source_loss: Annotated[Series, By("source")] = {}
    """The loss on each source, in the last step that had a sample of it."""
    validation_loss: float | None = None
    """The latest validation loss."""
    validation_bpb: float | None = None
    """That loss in bits for each byte of text, for pretraining with a tokenizer."""
    source_bpb: Annotated[Series, By("source")] = {}
    """The same, on each validation source."""
    gradient_norm: float | None = None
    """Global gradient norm of the last step, before clipping."""
    peak_gradient_norm: float | None = None
    """The highest of the steps of the last two minutes, or else that of the last step."""
    learning_rate: float | None = None
    """Learning rate of the last step."""
    reward_margin: float | None = None
    """For DPO, the last step's mean reward of a chosen reply less that of the rejected one."""
    reward_accuracy: float | None = None
    """For DPO, the share of the last step's pairs whose chosen reply has the higher reward."""
    validation_reward_margin: float | None = None
    """The latest reward margin on the validation data."""
    validation_reward_accuracy: float | None = None
    """The latest reward accuracy on the validation data."""
    dropped_records: Annotated[Series, By("reason")] = {}
    """Records of a fine-tuning job's data that give no sample."""
    cut_records: Annotated[Series, By("reason")] = {}
    """Those cut by the sequence length or the template."""


class Speed(Readings):
    """Speed"""

    tokens_per_second: float | None = None
    """Throughput over the last ten steps, and 0 between attempts."""
    planned_tokens_per_second: float | None = None
    """What those steps would give in the planner's time. Its CPU speeds are only nominal."""
    mfu_ratio: float | None = None
    """The model's FLOPs in those steps, as a share of the peak of the training nodes' devices."""
    step_seconds: float | None = None
    """The mean time of the last ten steps of the latest attempt."""
    peak_step_seconds: float | None = None
    """The longest step of the last two minutes, or else the last step."""
    planned_step_seconds: float | None = None
    """The planner's time for a step in the latest attempt's layout."""
    step_phase_seconds: Annotated[Series, By("phase")] = {}
    """Rank 0's mean time a step for `data`, `passes` (forward and backward), `reduce`,
    `snapshot` (the pause for one), `update` and `validation`."""
    seconds_left: float | None = None
    """The estimated time until the last step."""


class Nodes(Readings):
    """Nodes and layout"""

    state_info: Annotated[Series, By("phase", "reason")] = {}
    """1, with the phase and the reason that the head reports."""
    nodes: int
    """Nodes that train now."""
    spare_nodes: int | None = None
    """Nodes that are ready and do not train."""
    wanted_nodes: int | None = None
    """The job's `nodes.count`."""
    quarantined_nodes: int | None = None
    """Machines that the job avoids."""
    gpus: int | None = None
    """The GPUs of the latest attempt's nodes. 0 for a job on CPUs."""
    parallelism: Annotated[Series, By("dimension")] = {}
    """The latest attempt's `dp`, `tp` and `pp`."""
    node_step_seconds: ByNode = {}
    """The time a step that each node's slowest rank spends in layers' forward passes, with no
    wait for other nodes."""
    node_slowdown_ratio: ByNode = {}
    """That rank's time for a token, over the median rank's."""
    node_device_memory_bytes: ByNode = {}
    """The most GPU memory that one of the node's ranks has reserved. On CPUs, resident memory."""
    device_capacity_bytes: float | None = None
    """The memory that one rank's device has."""


class Saving(Readings):
    """Snapshots and checkpoints"""

    checkpoint_step: int | None = None
    """The step of the newest checkpoint."""
    checkpoint_age_seconds: float | None = None
    """Time since the newest checkpoint was committed, or else since the first step."""
    checkpoint_size_bytes: int | None = None
    """The size of the last checkpoint that this head committed."""
    checkpoint_upload_seconds: float | None = None
    """How long that one took, from the start of its upload to its commit."""
    checkpoint_cost_seconds: float | None = None
    """What a checkpoint takes from training."""
    checkpoint_interval_seconds: float | None = None
    """The tuned time between two checkpoints."""
    checkpoint_max_interval_seconds: float | None = None
    """The job's `checkpoint.maxInterval`."""
    saves_behind: bool | None = None
    """1 while checkpoints do not keep up."""
    snapshot_step: int | None = None
    """The step of the newest snapshot that peers have copied."""
    snapshot_cost_seconds: float | None = None
    """What a snapshot and its copy take from training."""
    snapshot_interval_seconds: float | None = None
    """The tuned time between two snapshots."""


class Reliability(Readings):
    """Failures and goodput"""

    progress_age_seconds: float | None = None
    """Time since the last step, or piece of DPO's reference, or else since the job started or was
    resumed. Absent after the final step."""
    failures_total: Annotated[Series, By("cause")] = {}
    """Attempts that a failure ended: by `node`, `rank`, `hang`, `numerics`, `memory`, `store` or
    `head`."""
    interruption_time_seconds: Annotated[Series, By("cause", "machine")] = {}
    """The Unix time of the latest failure of each cause, with the machine at fault if one is known,
    and of the latest `resize` and `handover` (a head that saved and was replaced)."""
    recovery_seconds: float | None = None
    """The time lost to the latest failure, repeated steps included."""
    mean_time_to_failure_seconds: float | None = None
    """The estimate for the nodes that train now."""
    goodput_ratio: float | None = None
    """The share of the job's time that went into new steps."""
    lost_seconds_total: Annotated[Series, By("cause")] = {}
    """The rest of its time: by those causes, and by `start`, `resize`, `handover` and `saving`."""
    repeated_steps_total: int | None = None
    """Steps that were taken again."""
    attempt: int | None = None
    """The number of the latest attempt."""
    attempt_start_time_seconds: float | None = None
    """The Unix time at which it was launched."""
    attempt_start_step: int | None = None
    """The step that it started from."""
    attempt_phase_seconds: Annotated[Series, By("phase")] = {}
    """What it took to `form` its groups, to `load`, and to take its `first_step`."""


class Operator(Readings):
    """The operator"""

    prefix: ClassVar[str] = "outlast_operator_"

    start_time_seconds: float
    """The Unix time at which it started."""
    jobs: Annotated[Series, By("job_kind", "phase")] = {}
    """How many jobs it runs or has run."""
    job_info: Annotated[Series, By(*JOB_LABELS, "phase", "reason")] = {}
    """1 for each job that has not finished, with its phase and reason. It is there even if the
    job has no head."""
    job_nodes: Annotated[Series, By(*JOB_LABELS, "state")] = {}
    """Such a job's nodes: `wanted`, its `minimum`, and those `training`."""
    job_failure_time_seconds: Annotated[Series, By(*JOB_LABELS, "reason")] = {}
    """The Unix time at which a job ended as `Failed`. It is there for an hour after that, or for
    five minutes if the job is deleted, and goes with a retry."""
    reconciles_total: Annotated[Series, By("result")] = {}
    """Passes over a job that ended in `success` or in an `error`."""
    reconcile_seconds_total: float = 0.0
    """The time that they took."""
    pod_writes_total: Annotated[Series, By("action")] = {}
    """Requests to `create` or `delete` a job's pod."""


JOB_TABLES = (Learning, Speed, Nodes, Saving, Reliability)
TABLES = (*JOB_TABLES, Operator)
