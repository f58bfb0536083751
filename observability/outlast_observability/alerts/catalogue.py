"""Each alert. `critical` means that training has stopped or its work is at risk."""

from dataclasses import replace

from outlast_observability.alerts.rules import Alert, Rule
from outlast_observability.alerts.states import (
    BELOW_PLAN,
    JOB,
    LOSS_RISEN,
    ON_CPUS,
    OVERDUE,
    RECORDINGS,
    STEP,
    STEP_SECONDS,
    STRAGGLING,
    UNSAVED,
    UNSEEN,
    WAITING,
    highest,
    lasts,
    lowest,
    minutes,
    now,
    operator_says,
    select,
)

# A job under `outlast run` has no namespace.
_THE_JOB = (
    "{{ $labels.job_kind }} {{ with $labels.job_namespace }}{{ . }}/{{ end }}{{ $labels.job_name }}"
)


def _rise(counter: str, window: str, *matchers: str) -> str:
    """Over all causes. `increase` would take a new head's small dip for a reset to zero.

    The latest value outlives its head by five minutes, so an alert on this must last as long, or
    it would fire for a new job that has the name of an old one.
    """
    series = select(counter, *matchers)
    latest = highest(f"max_over_time({series}[5m])", "cause")
    earliest = lowest(f"min_over_time({series}[{window}])", "cause")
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

DIVERGING = Alert(
    "OutlastJobDiverging",
    "critical",
    lasts(LOSS_RISEN, 10, of_last=15),
    "0s",
    f'The loss of {_THE_JOB} is {{{{ printf "%.2f" $value }}}} nats above its best of six hours.',
)

_SAVE_LIMIT = f"120 + 3 * ({now('outlast_checkpoint_max_interval_seconds')} + {STEP_SECONDS})"
# Only the minutes since the newest checkpoint: a healthy job too nearly always has unsaved steps.
_SAME_CHECKPOINT = f"({UNSAVED} == {UNSAVED} @ end())"
# For a long checkpoint.maxInterval, whole quarters of an hour, which are cheaper to count.
_QUARTERS = f"(count_over_time({_SAME_CHECKPOINT}[1d:15m]) - 1)"

# After a suspension the checkpoint is old, but the steps that it lacks are not.
CHECKPOINT_TOO_OLD = Alert(
    "OutlastCheckpointTooOld",
    "critical",
    f"""
    {lowest(select("outlast_checkpoint_age_seconds"))} > {_SAVE_LIMIT}
    and (
      60 * {minutes(_SAME_CHECKPOINT, of_last=60)} > {_SAVE_LIMIT}
      or 900 * {_QUARTERS} > clamp_max({_SAVE_LIMIT}, 12 * 3600)
    )
    """,
    "0s",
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
    highest(select("outlast_operator_job_failure_time_seconds"), "reason"),
    "0s",
    f"{_THE_JOB} has ended as Failed ({{{{ $labels.reason }}}}).",
)

# The head first gets its own chance to drop the node, which takes it twenty steps.
STRAGGLER = Alert(
    "OutlastStraggler",
    "warning",
    lasts(STRAGGLING, 30, of_last=40),
    "0s",
    f"{{{{ $labels.worker }}}} on {{{{ $labels.machine }}}} takes "
    f'{{{{ printf "%.2f" $value }}}} times as long as the other nodes of {_THE_JOB}.',
)

THROUGHPUT_LOW = Alert(
    "OutlastThroughputLow",
    "warning",
    lasts(BELOW_PLAN, 30, of_last=40),
    "0s",
    f"{_THE_JOB} trains at {{{{ humanizePercentage $value }}}} of its planned speed.",
)

# Not outlast_goodput_ratio, which a bad night hardly moves after weeks.
GOODPUT_LOW = Alert(
    "OutlastGoodputLow",
    "warning",
    f"{_rise('outlast_lost_seconds_total', '6h', 'cause!="start"')} / (6 * 3600) > 0.1",
    "5m",
    f"{_THE_JOB} has lost {{{{ humanizePercentage $value }}}} of the last six hours.",
)

_LONG_WAIT = lasts(WAITING, 15, of_last=30)
_HAS_TRAINED = f"({STEP} > 0 or {operator_says('phase="Recovering"')})"

WAITING_TO_GO_ON = Alert(
    "OutlastWaitingForNodes",
    "critical",
    f"{_LONG_WAIT} and {_HAS_TRAINED}",
    "0s",
    f"{_THE_JOB} has too few nodes to go on.",
)

WAITING_TO_START = replace(
    WAITING_TO_GO_ON,
    severity="warning",
    expression=f"{_LONG_WAIT} unless {_HAS_TRAINED}",
    summary=f"{_THE_JOB} has too few nodes to start.",
)

NOT_MONITORED = Alert(
    "OutlastJobNotMonitored",
    "warning",
    lasts(UNSEEN, 15, of_last=20),
    "0s",
    f"{_THE_JOB} runs, but Prometheus has no metrics of it, so most alerts cannot fire.",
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
    NOT_MONITORED,
    OPERATOR_DOWN,
)
RULES: tuple[Rule, ...] = (*RECORDINGS, *ALERTS)
