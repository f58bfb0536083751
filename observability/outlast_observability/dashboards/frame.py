"""What surrounds the panels: variables, annotations, links and rows."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from grafana_foundation_sdk.builders.dashboard import (
    AnnotationQuery,
    Dashboard,
    DashboardLink,
    DatasourceVariable,
    QueryVariable,
    Row,
)
from grafana_foundation_sdk.models import dashboard

from outlast_core.policy.timesheet import FAULTS
from outlast_observability.alerts.states import NAMED
from outlast_observability.dashboards.panels import DATASOURCE, Panel
from outlast_observability.dashboards.promql import JOB, name, one_of
from outlast_observability.metrics import JOB_LABELS

TRAINING, RELIABILITY, ALL_JOBS = "outlast-training", "outlast-reliability", "outlast-cluster"
DPO_ROW = "DPO"
_TITLES = {
    TRAINING: "Training health",
    RELIABILITY: "Reliability and checkpoints",
    ALL_JOBS: "All jobs",
}
_TAG = "outlast"

type Rows = Mapping[str, Sequence[Panel]]
"""By heading. The first has none."""


def job_dashboard(uid: str, about: str, rows: Rows) -> dashboard.Dashboard:
    board = _dashboard(uid, about, rows)
    # The kind comes last, so that it fills itself in unless two kinds share a name.
    chosen: list[str] = []
    for label, title in ("job_namespace", "Namespace"), ("job_name", "Job"), ("job_kind", "Kind"):
        board.with_variable(_choice(label, title, label, chosen))
        chosen.append(f'{label}="${label}"')
    restarts = [cause for cause in FAULTS if cause != "numerics"]
    board.annotation(_marks("Restart", "red", [*restarts, "handover"]))
    board.annotation(_marks("Rollback", "purple", ["numerics"]))
    board.annotation(_marks("Resize", "blue", ["resize"]))
    return _built(board)


def cluster_dashboard(about: str, rows: Rows) -> dashboard.Dashboard:
    everything = dashboard.VariableOption(text="All", value="$__all")
    namespaces = _choice("namespaces", "Namespace", "job_namespace", []).multi(True)
    namespaces.include_all(True).all_value(".*").current(everything)
    return _built(_dashboard(ALL_JOBS, about, rows).with_variable(namespaces))


def job_links() -> list[DashboardLink]:
    """From a row of a table to its job."""
    job = "".join(f"&var-{each}=${{__data.fields.{each}:percentencode}}" for each in JOB_LABELS)
    query = "${__url_time_range}&${datasource:queryparam}" + job
    return [DashboardLink(_TITLES[uid]).url(f"/d/{uid}?{query}") for uid in (TRAINING, RELIABILITY)]


def _dashboard(uid: str, about: str, rows: Rows) -> Dashboard:
    others = DashboardLink("Outlast").type(dashboard.DashboardLinkType.DASHBOARDS).tags([_TAG])
    board = (
        Dashboard(f"Outlast / {_TITLES[uid]}")
        .uid(uid)
        .description(about)
        .tags([_TAG])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(dashboard.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    ids = count(1)
    for heading, panels in rows.items():
        row = Row(heading).id(next(ids))
        if heading == DPO_ROW:
            # Panels inside a row collapse it.
            for panel in panels:
                row.with_panel(panel.id(next(ids)))
            board.with_row(row)
            continue
        if heading:
            board.with_row(row)
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board


def _built(builder: Dashboard) -> dashboard.Dashboard:
    """Without the SDK's defaults that Grafana's schema refuses, or that hide controls in a menu."""
    board = builder.build()
    for variable in board.templating.list_val or []:
        variable.auto = variable.auto_min = variable.auto_count = None
    controls: list[Any] = [*(board.links or []), *(board.annotations.list_val or [])]
    for control in controls:
        control.placement = None
    return board


def _choice(variable: str, title: str, label: str, matchers: Sequence[str]) -> QueryVariable:
    states = "state_info", "operator_job_info", "operator_job_failure_time_seconds"
    jobs = one_of("__name__", *map(name, states))
    return (
        QueryVariable(variable)
        .label(title)
        .datasource(DATASOURCE)
        .query(f"label_values({{{', '.join([jobs, NAMED, *matchers])}}}, {label})")
        # Not with each time range: a zoom to before the job began would switch to another job.
        .refresh(dashboard.VariableRefresh.ON_DASHBOARD_LOAD)
        .sort(dashboard.VariableSort.ALPHABETICAL_ASC)
        .allow_custom_value(False)
    )


def _marks(title: str, colour: str, causes: Sequence[str]) -> AnnotationQuery:
    """Grafana reads each value as milliseconds, and makes one mark of a run of equal ones."""
    times = JOB.where(one_of("cause", *causes)).highest("interruption_time_seconds")
    return (
        AnnotationQuery()
        .name(f"{title}s")
        .datasource(DATASOURCE)
        .icon_color(colour)
        .expr(f"{times} * 1000")
        .use_value_for_time(True)
        .title_format(title)
        .text_format("Cause: {{cause}}")
        # A tag is left out if its label is, where a text would show the label's name.
        .tag_keys("machine")
    )
