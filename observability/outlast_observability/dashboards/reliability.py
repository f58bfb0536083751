"""Reliability and checkpoints: what has failed, what it cost, and what the next one would cost."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from outlast_observability.dashboards import vitals
from outlast_observability.dashboards.frame import RELIABILITY, Rows, job_dashboard
from outlast_observability.dashboards.panels import Panel, bars, figure, graph, ranking, stack
from outlast_observability.dashboards.promql import JOB


def dashboard() -> Dashboard:
    rows: Rows = {
        "": [vitals.goodput(), vitals.checkpoint_age(), *vitals.cost()],
        "Failures": _failures(),
        "Recovery": _recovery(),
        "Checkpoints and snapshots": _saving(),
    }
    return job_dashboard(RELIABILITY, "One job's failures, their cost, and its checkpoints.", rows)


def _failures() -> list[Panel]:
    return [
        ranking(
            "Where time was lost",
            "In the job's whole life. Start, resize, handover and saving are not failures.",
            JOB.total("lost_seconds_total"),
            "s",
            "{{cause}}",
        ).span(12),
        vitals.machines_at_fault(JOB),
        bars(
            "Failures by cause",
            "Attempts that a failure ended, in each bar's time.",
            "none",
            {"{{cause}}": JOB.rise("failures_total")},
        ).decimals(0),
        bars(
            "Time lost by cause",
            "What was lost while the job had no head is in the bar in which the next appeared.",
            "s",
            {"{{cause}}": JOB.rise("lost_seconds_total")},
        ),
        graph(
            "Goodput so far",
            "The share of the job's life until then that went into new steps.",
            "percentunit",
            {"goodput": JOB.now("goodput_ratio")},
        ).max(1),
    ]


def _recovery() -> list[Panel]:
    nodes = {
        "training": JOB.lowest("nodes"),
        "wanted": JOB.now("wanted_nodes"),
        "spare": JOB.now("spare_nodes"),
        "quarantined": JOB.now("quarantined_nodes"),
    }
    layout = {"{{dimension}}": JOB.now("parallelism")}
    figures = [
        figure(
            "Last recovery",
            "The time lost to the latest failure, repeated steps included.",
            JOB.now("recovery_seconds"),
            "s",
        ),
        figure(
            "Mean time to failure",
            "Estimated for the nodes that train now. It sets the intervals between saves.",
            JOB.now("mean_time_to_failure_seconds"),
            "s",
        ),
        figure(
            "Repeated steps",
            "Steps taken again, in all.",
            JOB.total("repeated_steps_total"),
            "none",
        ),
        figure("Attempt", "Each restart and resize begins a new one.", JOB.now("attempt"), "none"),
    ]
    return [
        *(each.span(6) for each in figures),
        graph("Nodes", "Training is the lowest count, so a short outage shows.", "none", nodes)
        .decimals(0)
        .min(0),
        graph("Layout", "Data, tensor and pipeline parallelism.", "none", layout)
        .decimals(0)
        .min(0),
        stack(
            "Start of the latest attempt",
            "The time to form its groups, to load its state and to take its first step.",
            "s",
            {"{{phase}}": JOB.now("attempt_phase_seconds")},
        ),
    ]


def _saving() -> list[Panel]:
    ages = {
        "age": JOB.highest("checkpoint_age_seconds"),
        "tuned interval": JOB.now("checkpoint_interval_seconds"),
        "longest interval": JOB.now("checkpoint_max_interval_seconds"),
    }
    exposed = {
        f"since the {kind}": f"clamp_min({JOB.now('step')} - {JOB.now(f'{kind}_step')}, 0)"
        for kind in ("checkpoint", "snapshot")
    }
    costs = {kind: JOB.now(f"{kind}_cost_seconds") for kind in ("checkpoint", "snapshot")}
    panels = [
        graph("Checkpoint age and interval", "The age should stay near the interval.", "s", ages),
        graph(
            "Steps at risk",
            "A lost node undoes those since the snapshot; losing all, those since the checkpoint.",
            "none",
            exposed,
        ),
        graph("Pause for a save", "What one save takes from training.", "s", costs),
        graph(
            "Upload time",
            "Training goes on meanwhile. Checkpoints fall behind if it exceeds their interval.",
            "s",
            {"upload": JOB.highest("checkpoint_upload_seconds")},
        ),
        graph(
            "Checkpoint size",
            "That of the last one that this head committed.",
            "bytes",
            {"size": JOB.now("checkpoint_size_bytes")},
        ),
        graph(
            "Snapshot interval",
            "Tuned from a snapshot's cost and the mean time to failure.",
            "s",
            {"interval": JOB.now("snapshot_interval_seconds")},
        ),
    ]
    return [panel.min(0) for panel in panels]
