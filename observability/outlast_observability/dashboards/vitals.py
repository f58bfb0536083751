"""Figures and limits that more than one dashboard shows."""

from grafana_foundation_sdk.builders import stat, table

from outlast_observability.dashboards.frame import job_links
from outlast_observability.dashboards.panels import (
    Column,
    Levels,
    figure,
    listing,
    worse_above,
    worse_below,
)
from outlast_observability.dashboards.promql import JOB, Scope

GOODPUT = worse_below(0.9, 0.75)
PROGRESS_AGE = worse_above(300, 900)
CHECKPOINT_AGE = worse_above(900, 1800)
ANY_IS_BAD: Levels = (None, "green"), (1, "red")
JOB_HEADINGS = {"job_namespace": "Namespace", "job_name": "Job", "job_kind": "Kind"}


def goodput() -> stat.Panel:
    about = "The share of the job's whole life that went into new steps."
    return figure("Goodput", about, JOB.now("goodput_ratio"), "percentunit", GOODPUT)


def checkpoint_age() -> stat.Panel:
    about = (
        "What would be trained again if all nodes were lost now. "
        "The colours suit the default checkpoint.maxInterval, 5 minutes."
    )
    return figure("Checkpoint age", about, JOB.now("checkpoint_age_seconds"), "s", CHECKPOINT_AGE)


def cost() -> list[stat.Panel]:
    return [
        figure("Failures", "Attempts that a failure ended, in all.", JOB.failures(), "none"),
        figure(
            "Time lost to failures",
            "In the job's whole life: from each fault until the job was past its highest step.",
            JOB.seconds_lost(),
            "s",
        ),
        figure(
            "GPU-hours lost",
            "That time, times the job's mean number of GPUs in the time range. 0 on CPUs.",
            JOB.gpu_hours_lost(),
            "short",
        ),
        figure(
            "Last node at fault",
            "The machine of the latest failure that had one, with the cause and the time.",
            f"topk(1, {JOB.blame()})",
            "dateTimeFromNow",
            label="{{machine}} ({{cause}})",
        ),
    ]


def machines_at_fault(scope: Scope) -> table.Panel:
    return listing(
        "Machines at fault",
        "Failures in the time range, and the latest of each cause before it. "
        "Two of one cause within a minute may count as one.",
        {"machine": "Machine", "cause": "Cause", **(JOB_HEADINGS if scope.keep else {})},
        [
            Column("Failures", scope.times_blamed(), levels=((None, "text"), (2, "red"))),
            Column("Latest", scope.blame(), "dateTimeFromNow"),
        ],
        worst_first="Latest",
        links=job_links(),
    )
