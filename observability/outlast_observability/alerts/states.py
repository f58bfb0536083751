"""Recording rules: what the alerts need to know of each job, as one series a job.

A job's raw series change their target labels with each head, two heads may overlap, and one may be
scraped twice. So every expression first reduces them to the job's own labels.
"""

from outlast_core.policy.health import STRAGGLER_LIMITS
from outlast_observability.alerts.rules import Recording
from outlast_observability.metrics import JOB_LABELS

JOB = ", ".join(JOB_LABELS)
# A head of version 0.1.0 has no job labels, so all such jobs would merge into one.
NAMED = 'job_name!=""'


def select(metric: str, *matchers: str) -> str:
    return f"{metric}{{{', '.join([NAMED, *matchers])}}}"


def highest(series: str, *labels: str) -> str:
    return f"max by ({', '.join([JOB, *labels])}) ({series})"


def lowest(series: str, *labels: str) -> str:
    return f"min by ({', '.join([JOB, *labels])}) ({series})"


def now(metric: str) -> str:
    return highest(select(metric))


def operator_says(*matchers: str) -> str:
    return highest(select("outlast_operator_job_info", *matchers))


def head_says(*matchers: str) -> str:
    return highest(select("outlast_state_info", *matchers))


def minutes(state: Recording | str, of_last: int) -> str:
    """For how many of the last minutes the state held."""
    return f"count_over_time({state}[{of_last}m:15s]) / 4"


def lasts(state: Recording, at_least: int, of_last: int) -> str:
    """Unlike an alert's `for`, this outlives a missed scrape and a change of head."""
    return f"{state} and {minutes(state, of_last)} >= {at_least}"


STEP = now("outlast_step")
ON_CPUS = f"{now('outlast_gpus')} == 0"

STEP_SECONDS = Recording(
    "job_name:outlast_step_seconds:max",
    f"""
    {now("outlast_step_seconds")}
    or {now("outlast_planned_step_seconds")}
    or 0 * {STEP}
    """,
)

# It is meant not to train.
HELD = Recording(
    "job_name:outlast_held:max",
    f"""
    {operator_says('phase="Suspended"')}
    or {operator_says('reason=~"Queued|Preempted|Stopping"')}
    or {head_says('phase=~"Suspended|Succeeded|Failed"')}
    """,
)

# A new job whose head has no node yet has only the operator to speak for it. So has a job
# whose head is not scraped.
WAITING = Recording(
    "job_name:outlast_waiting:max",
    f"""
    (
      {head_says('reason="WaitingForNodes"')}
      or {operator_says('phase="Pending", reason=~"Unschedulable|PodsRefused|PodsStarting"')}
      or {operator_says('reason=~"NodesFreed|WaitingForNodes"')}
    )
    unless {HELD}
    """,
)

# A step is overdue, or no head is there to take one. A new job that tokenises is still Pending.
OVERDUE = Recording(
    "job_name:outlast_overdue:max",
    f"""
    (
      {lowest(select("outlast_progress_age_seconds"))} > 60 + 3 * {STEP_SECONDS}
      or (
        {operator_says('phase="Recovering"')}
        or {operator_says('reason="HeadNotAnswering"')}
      ) unless {now("outlast_progress_age_seconds")}
    )
    unless ({HELD} or {WAITING} or {head_says('reason="Exporting"')})
    """,
)

# While there are steps that no checkpoint holds: the newest checkpoint's step, or 0.
UNSAVED = Recording(
    "job_name:outlast_unsaved_after_step:max",
    f"({now('outlast_checkpoint_step')} or 0 * {STEP}) < {STEP}",
)

# The gauge keeps its last value while nothing trains, which may be that of a spike.
_LOSS = highest(f"{select('outlast_loss')} and {select('outlast_tokens_per_second')} > 0")

# Only of a window that is mostly full, or one easy batch would pass for the job's best.
MEDIAN_LOSS = Recording(
    "job_name:outlast_loss:median15m",
    f"""
    quantile_over_time(0.5, {_LOSS}[15m:15s])
    and {minutes(_LOSS, of_last=15)} >= 10
    """,
)

# A job whose step is far below its highest is a new one of the same name.
LOSS_RISEN = Recording(
    "job_name:outlast_loss_risen:max",
    f"""
    {MEDIAN_LOSS} - min_over_time({MEDIAN_LOSS}[6h]) > 0.25
    and {STEP} >= 0.9 * {highest(f"max_over_time({select('outlast_step')}[6h])")}
    """,
)

_RATIO = select("outlast_node_slowdown_ratio")
_SLOWDOWN = highest(f"avg_over_time({_RATIO}[10m]) and {_RATIO}", "worker", "machine")

# One series for each such node.
STRAGGLING = Recording(
    "worker:outlast_straggling:max",
    f"""
    {_SLOWDOWN} > {STRAGGLER_LIMITS["cpu"]}
    or {_SLOWDOWN} > {STRAGGLER_LIMITS["gpu"]} unless on ({JOB}) {ON_CPUS}
    """,
)

BELOW_PLAN = Recording(
    "job_name:outlast_below_plan:max",
    f"""
    ({now("outlast_tokens_per_second")} > 0)
    / {now("outlast_planned_tokens_per_second")} < 0.5
    and {now("outlast_gpus")} > 0
    """,
)

# A head that does not answer the operator either makes the job overdue.
UNSEEN = Recording(
    "job_name:outlast_unseen:max",
    f"""
    {operator_says('phase="Running"', 'reason!="HeadNotAnswering"')}
    unless {head_says()}
    """,
)

RECORDINGS = (
    STEP_SECONDS,
    HELD,
    WAITING,
    OVERDUE,
    UNSAVED,
    MEDIAN_LOSS,
    LOSS_RISEN,
    STRAGGLING,
    BELOW_PLAN,
    UNSEEN,
)
