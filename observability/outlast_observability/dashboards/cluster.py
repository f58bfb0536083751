"""All jobs: which one needs attention, and is the operator well?"""

from grafana_foundation_sdk.models.common import BigValueTextMode
from grafana_foundation_sdk.models.dashboard import Dashboard

from outlast_observability.dashboards import vitals
from outlast_observability.dashboards.frame import cluster_dashboard, job_links
from outlast_observability.dashboards.panels import (
    Column,
    Panel,
    coloured,
    crowd,
    figure,
    graph,
    listing,
    override,
    stack,
)
from outlast_observability.dashboards.promql import (
    CLUSTER,
    EACH_JOB,
    POINT,
    Scope,
    labelled,
    or_named,
    or_zero,
)
from outlast_observability.metrics import JOB_LABELS

_JOB = "{{job_namespace}}/{{job_name}}"
_HELD_UP = "Pending", "Recovering", "Unknown"
_PHASES = {"Running": "green", **dict.fromkeys(_HELD_UP, "orange"), "Failed": "red"}
# The operator's own alerts belong to no namespace, and matter to all.
_ALERTS = Scope(('job_namespace=~"$namespaces|"',)).alerts()


def dashboard() -> Dashboard:
    rows = {
        "": [*_summary(), _jobs(), _alerts(), vitals.machines_at_fault(EACH_JOB)],
        "Over time": _trends(),
        "Operator": _operator(),
    }
    return cluster_dashboard("Every Outlast job of the cluster, and the operator.", rows)


def _summary() -> list[Panel]:
    def jobs(*phases: str) -> str:
        return or_zero(f"count({EACH_JOB.state(*phases)})")

    started = CLUSTER.select("operator_start_time_seconds")
    up = labelled(f"group({started})", "is", "Up")
    return [
        figure(
            "Alerts firing",
            "Outlast's alerts, for these jobs and for the operator.",
            or_zero(f"count({_ALERTS})"),
            "none",
            vitals.ANY_IS_BAD,
        ),
        figure(
            "Operator",
            "While it is down, training goes on but no pod is replaced.",
            or_named(up, "is", "Down"),
            "none",
            ((None, "red"), (1, "green")),
            label="{{is}}",
        ).text_mode(BigValueTextMode.NAME),
        figure(
            "Jobs running",
            "Those in the phase Running, whose head answers.",
            jobs("Running"),
            "none",
        ),
        figure(
            "Jobs held up",
            "Those in the phase Pending or Recovering, or whose head does not answer.",
            jobs(*_HELD_UP),
            "none",
            ((None, "green"), (1, "orange")),
        ),
        figure(
            "GPUs in jobs",
            "Those of each job's latest attempt.",
            or_zero(f"sum({EACH_JOB.now('gpus')})"),
            "none",
        ),
        figure(
            "GPU-hours lost",
            "To failures, in the whole life of each job that ran in the time range.",
            or_zero(f"sum({EACH_JOB.gpu_hours_lost()})"),
            "short",
        ),
    ]


def _jobs() -> Panel:
    def listed(query: str) -> str:
        """Totals outlive their jobs, which would leave rows with nothing else."""
        return f"{query} and on ({', '.join(JOB_LABELS)}) {EACH_JOB.state()}"

    def nodes(state: str) -> str:
        return EACH_JOB.sum(EACH_JOB.where(f'state="{state}"').now("operator_job_nodes"))

    now = EACH_JOB.now
    alerts = f"{EACH_JOB.sum(EACH_JOB.alerts())} or 0 * {EACH_JOB.sum(EACH_JOB.state())}"
    panel = listing(
        "Jobs",
        "Those that have not finished, or failed in the last hour. "
        "One with no head has only its phase, alerts and nodes.",
        {**vitals.JOB_HEADINGS, "phase": "Phase", "reason": "Reason"},
        [
            Column("State", EACH_JOB.state(), None),
            Column("Alerts", alerts, levels=vitals.ANY_IS_BAD),
            Column("Nodes", f"{nodes('training')} or {now('nodes')}"),
            Column("Wanted", f"{nodes('wanted')} or {now('wanted_nodes')}"),
            Column("Done", f"{now('step')} / {now('final_step')}", "percentunit"),
            Column("Loss", now("loss")),
            Column("Last step", now("progress_age_seconds"), "s", vitals.PROGRESS_AGE),
            Column("Checkpoint", now("checkpoint_age_seconds"), "s", vitals.CHECKPOINT_AGE),
            Column("Goodput", now("goodput_ratio"), "percentunit", vitals.GOODPUT),
            Column("Failures", listed(EACH_JOB.failures())),
            Column("Time lost", listed(EACH_JOB.seconds_lost()), "s"),
            Column("GPU-hours lost", listed(EACH_JOB.gpu_hours_lost()), "short"),
        ],
        worst_first="Alerts",
        links=job_links(),
    )
    look = {"mappings": [coloured(_PHASES)], "custom.cellOptions": {"type": "color-text"}}
    override(panel, "phase", look)
    return panel.span(24).height(10).min_width(80)


def _alerts() -> Panel:
    return listing(
        "Firing alerts",
        "Each has an entry in the runbook.",
        {"alertname": "Alert", "severity": "Severity", **vitals.JOB_HEADINGS},
        [Column("Firing", or_named(_ALERTS, "alertname", "None"), None)],
        links=job_links(),
    )


def _trends() -> list[Panel]:
    return [
        crowd(
            "Tokens a second",
            "0 between a job's attempts.",
            "short",
            {_JOB: EACH_JOB.mean("tokens_per_second")},
        ).min(0),
        stack("Nodes training", "By job.", "none", {_JOB: EACH_JOB.now("nodes")}).decimals(0),
        crowd(
            "Time since the last step",
            "Jobs that climb together share a cause, such as the store or the network.",
            "s",
            {_JOB: EACH_JOB.highest("progress_age_seconds")},
        ).min(0),
    ]


def _operator() -> list[Panel]:
    def rate(counter: str, by: str = "") -> str:
        # Unlike a job's counters, these do start again from 0.
        return f"sum by ({by}) (rate({CLUSTER.select(counter)}[{POINT}]))"

    passes = "operator_reconciles_total"
    panels = [
        stack(
            "Jobs by phase",
            "In all namespaces, finished ones included.",
            "none",
            {"{{phase}}": f"sum by (phase) ({CLUSTER.now('operator_jobs')})"},
        ).decimals(0),
        graph(
            "Reconciles",
            "Passes over a job. The operator's log explains errors.",
            "ops",
            {"{{result}}": rate(passes, "result")},
        ),
        graph(
            "Time for a reconcile",
            "The mean. It grows when the API server or a head is slow.",
            "s",
            {"mean": f"{rate('operator_reconcile_seconds_total')} / {rate(passes)}"},
        ),
        graph(
            "Pod writes",
            "A steady flow means that pods keep being replaced.",
            "ops",
            {"{{action}}": rate("operator_pod_writes_total", "action")},
        ),
    ]
    return [panel.span(6).min(0) for panel in panels]
