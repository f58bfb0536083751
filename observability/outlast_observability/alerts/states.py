"""Recording rules: what the alerts need to know of each job, as one series a job.

A job's raw series change their target labels with each head, two heads may overlap, and one may be
scraped twice. So every expression first reduces them to the job's own labels.
"""

from outlast_observability.alerts.rules import Recording
from outlast_observability.metrics import JOB_LABELS

JOB = ", ".join(JOB_LABELS)


def highest(series: str, *labels: str) -> str:
    return f"max by ({', '.join([JOB, *labels])}) ({series})"


def lowest(series: str, *labels: str) -> str:
    return f"min by ({', '.join([JOB, *labels])}) ({series})"


def operator_says(matchers: str) -> str:
    return highest(f"outlast_operator_job_info{{{matchers}}}")


def head_says(matchers: str) -> str:
    return highest(f"outlast_state_info{{{matchers}}}")


def minutes(state: Recording, of_last: int) -> str:
    """For how many of the last minutes the state held."""
    return f"count_over_time({state}[{of_last}m:15s]) / 4"


STEP = highest("outlast_step")
ON_CPUS = f"{highest('outlast_gpus')} == 0"
_UNSAVED = f"{STEP} > ({highest('outlast_checkpoint_step')} or 0 * {STEP})"

STEP_SECONDS = Recording(
    "job_name:outlast_step_seconds:max",
    f"""
    {highest("outlast_step_seconds")}
    or {highest("outlast_planned_step_seconds")}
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

# A new job whose head has no node yet has only the operator to speak for it.
WAITING = Recording(
    "job_name:outlast_waiting:max",
    f"""
    (
      {head_says('reason="WaitingForNodes"')}
      or {operator_says('phase="Pending", reason=~"Unschedulable|PodsRefused|PodsStarting"')}
    )
    unless {HELD}
    """,
)

# A step is overdue, or no head is there to take one. A new job that tokenises is still Pending.
OVERDUE = Recording(
    "job_name:outlast_overdue:max",
    f"""
    (
      {lowest("outlast_progress_age_seconds")} > 60 + 3 * {STEP_SECONDS}
      or (
        {operator_says('phase="Recovering"')}
        or {operator_says('reason="HeadNotAnswering"')}
      ) unless {highest("outlast_progress_age_seconds")}
    )
    unless ({HELD} or {WAITING} or {head_says('reason="Exporting"')})
    """,
)

# It keeps its own last value for as long as there are steps that no checkpoint holds.
UNSAVED_SINCE = Recording(
    name := "job_name:outlast_unsaved_since_seconds:min",
    f"""
    ({name} or time() + 0 * {STEP})
    and {_UNSAVED}
    """,
)

# Only of a window that is mostly full, or one easy batch would pass for the job's best.
MEDIAN_LOSS = Recording(
    "job_name:outlast_loss:median15m",
    f"""
    quantile_over_time(0.5, {highest("outlast_loss")}[15m:15s])
    and count_over_time({highest("outlast_loss")}[15m:15s]) >= 40
    """,
)

RECORDINGS = (STEP_SECONDS, HELD, WAITING, OVERDUE, UNSAVED_SINCE, MEDIAN_LOSS)
