"""The committed dashboards, and their queries as Prometheus would get them."""

import json
import re
from pathlib import Path
from string import Template
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parents[3] / "observability/dashboards"


class Query(NamedTuple):
    dashboard: str
    title: str
    """`Panel: legend`, `Table: column`, `annotation: Name` or `variable: name`."""
    promql: str


def dashboards():
    return {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}


def panels(parent, without=None):
    """Those in collapsed rows too, except the row titled `without`."""
    for panel in parent["panels"]:
        if panel["type"] != "row":
            yield panel
        elif panel["title"] != without:
            yield from panels(panel)


def queries(namespace, kind, name, interval=15, scrape=15, span=3600):
    """For one job, with times in whole seconds. Only a DPOJob gets the DPO row's."""
    fill = {
        "job_namespace": namespace,
        "job_kind": kind,
        "job_name": name,
        "namespaces": ".*",
        "__interval": f"{interval}s",
        "__rate_interval": f"{max(interval + scrape, 4 * scrape)}s",
        "__range": f"{span}s",
    }
    for uid, board in dashboards().items():
        for title, text in _written(board, None if kind == "DPOJob" else "DPO"):
            yield Query(uid, title, Template(text).substitute(fill))


def _written(board, without):
    for panel in panels(board, without):
        for target in panel["targets"]:
            part = target["legendFormat"] or target["refId"]
            yield ": ".join(dict.fromkeys([panel["title"], part])), target["expr"]
    for annotation in board["annotations"].get("list", []):
        yield f"annotation: {annotation['name']}", annotation["expr"]
    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield f"variable: {variable['name']}", f"group by ({label}) ({series})"
