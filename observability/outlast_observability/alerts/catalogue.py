"""Each alert. `critical` means that training has stopped or its work is at risk."""

from dataclasses import replace

from outlast_observability.alerts.rules import Alert, Rule
from outlast_observability.alerts.states import (
    JOB,
    MEDIAN_LOSS,
    ON_CPUS,
    OVERDUE,
    RECORDINGS,
    STEP,
    STEP_SECONDS,
    UNSAVED_SINCE,
    WAITING,
    highest,
    lowest,
    minutes,
)

# A job under `outlast run` has no namespace.
_THE_JOB = (
    "{{ $labels.job_kind }} {{ with $labels.job_namespace }}{{ . }}/{{ end }}{{ $labels.job_name }}"
)


def _rise(counter: str, window: str) -> str:
    """Over all causes. `increase` would take a new head's small dip for a reset to zero.

    The latest value outlives its head by five minutes, so an alert on this must last as long, or
    it would fire for a new job that has the name of an old one.
    """
    latest = highest(f"max_over_time({counter}[5m])", "cause")
    earliest = lowest(f"min_over_time({counter}[{window}])", "cause")
    return f"sum by ({JOB}) ({latest} - {earliest})"


# Minutes are added up, so that neither a short wait for nodes nor a new head restarts the clock,
# and a long wait leaves the next attempt all its time. NCCL may take ten minutes to form.
STALLED = Alert(
    "OutlastJobStalled",
    "critical",
    f"""
    {OVERDUE} and (
      {minutes(OVERDUE, of_last=30)} >= 15
      or {minutes(OVERDUE, of_last=4)} >= 2 and {ON_CPUS}
    )
    """,
    "0s",
    f"{_THE_JOB} should be training, and finishes no step.",
)

# A job whose step is far below its highest is a new one of the same name.
DIVERGING = Alert(
    "OutlastJobDiverging",
    "critical",
    f"""
    {MEDIAN_LOSS} - min_over_time({MEDIAN_LOSS}[6h]) > 0.25
    and {STEP} >= 0.9 * {highest("max_over_time(outlast_step[6h])")}
    """,
    "10m",
    f'The loss of {_THE_JOB} is {{{{ printf "%.2f" $value }}}} nats above its best of six hours.',
)

_SAVE_LIMIT = f"60 + 3 * ({highest('outlast_checkpoint_max_interval_seconds')} + {STEP_SECONDS})"

# After a suspension the checkpoint is old, but the steps that it lacks are not.
CHECKPOINT_TOO_OLD = Alert(
    "OutlastCheckpointTooOld",
    "critical",
    f"""
    {lowest("outlast_checkpoint_age_seconds")} > {_SAVE_LIMIT}
    and time() - {UNSAVED_SINCE} > {_SAVE_LIMIT}
    """,
    "1m",
    f"{_THE_JOB} has unsaved steps, and no checkpoint for {{{{ humanizeDuration $value }}}}.",
)

FAILING_REPEATEDLY = Alert(
    "OutlastJobFailingRepeatedly",
    "warning",
    f"{_rise('outlast_failures_total', '1h')} >= 3",
    "5m",
    f"{_THE_JOB} has had {{{{ $value }}}} failures in an hour.",
)

FAILED = Alert(
    "OutlastJobFailed",
    "critical",
    highest("outlast_operator_job_failure_time_seconds", "reason"),
    "0s",
    f"{_THE_JOB} has ended as Failed ({{{{ $labels.reason }}}}).",
)

_SLOWDOWN = highest(
    "avg_over_time(outlast_node_slowdown_ratio[10m]) and outlast_node_slowdown_ratio",
    "worker",
    "machine",
)

# The head first gets its own chance to drop the node, which takes it twenty steps.
STRAGGLER = Alert(
    "OutlastStraggler",
    "warning",
    f"""
    {_SLOWDOWN} > 2
    or {_SLOWDOWN} > 1.2 unless on ({JOB}) {ON_CPUS}
    """,
    "30m",
    f"{{{{ $labels.worker }}}} on {{{{ $labels.machine }}}} takes "
    f'{{{{ printf "%.2f" $value }}}} times as long as the other nodes of {_THE_JOB}.',
)

THROUGHPUT_LOW = Alert(
    "OutlastThroughputLow",
    "warning",
    f"""
    ({highest("outlast_tokens_per_second")} > 0)
    / {highest("outlast_planned_tokens_per_second")} < 0.5
    and {highest("outlast_gpus")} > 0
    """,
    "30m",
    f"{_THE_JOB} trains at {{{{ humanizePercentage $value }}}} of its planned speed.",
)

# Not outlast_goodput_ratio, which a bad night hardly moves after weeks.
GOODPUT_LOW = Alert(
    "OutlastGoodputLow",
    "warning",
    f"{_rise('outlast_lost_seconds_total{cause!="start"}', '6h')} / (6 * 3600) > 0.1",
    "5m",
    f"{_THE_JOB} has lost {{{{ humanizePercentage $value }}}} of the last six hours.",
)

_LONG_WAIT = f"{WAITING} and {minutes(WAITING, of_last=30)} >= 15"

WAITING_TO_GO_ON = Alert(
    "OutlastWaitingForNodes",
    "critical",
    f"{_LONG_WAIT} and {STEP} > 0",
    "0s",
    f"{_THE_JOB} has too few nodes to go on.",
)

WAITING_TO_START = replace(
    WAITING_TO_GO_ON,
    severity="warning",
    expression=f"{_LONG_WAIT} unless {STEP} > 0",
    summary=f"{_THE_JOB} has too few nodes to start.",
)

OPERATOR_DOWN = Alert(
    "OutlastOperatorDown",
    "critical",
    """
    absent(outlast_operator_start_time_seconds)
    or max(changes(outlast_operator_start_time_seconds[30m])) >= 3
    or (
      sum(rate(outlast_operator_reconciles_total{result="error"}[5m])) > 0
      unless sum(rate(outlast_operator_reconciles_total{result="success"}[5m])) > 0
    )
    """,
    "5m",
    "Outlast's operator is gone, keeps restarting or fails at every job, so no pod is replaced.",
)

ALERTS = (
    STALLED,
    DIVERGING,
    CHECKPOINT_TOO_OLD,
    FAILING_REPEATEDLY,
    FAILED,
    STRAGGLER,
    THROUGHPUT_LOW,
    GOODPUT_LOW,
    WAITING_TO_GO_ON,
    WAITING_TO_START,
    OPERATOR_DOWN,
)
RULES: tuple[Rule, ...] = (*RECORDINGS, *ALERTS)
