import pytest

from tests.observability.dashboards.grafana import faults, load_schemas
from tests.observability.dashboards.queries import dashboards, panels

MISTAKES = {
    "titel": lambda board, graph: graph.update(titel="Loss"),
    "'wide' is not": lambda board, graph: graph["gridPos"].update(w="wide"),
    "7 is not one of": lambda board, graph: board.update(graphTooltip=7),
    "unknown panel type": lambda board, graph: graph.update(type="timeserie"),
    "unknown unit": lambda board, graph: graph["fieldConfig"]["defaults"].update(unit="seconds"),
    "'all' is not one of": lambda board, graph: graph["options"]["tooltip"].update(mode="all"),
    "fillOpaque": lambda board, graph: graph["fieldConfig"]["overrides"].append(
        {"matcher": {"id": "byName"}, "properties": [{"id": "custom.fillOpaque", "value": 1}]}
    ),
    "valueForTime": lambda board, graph: board["annotations"]["list"][0].update(valueForTime=True),
}


@pytest.fixture(scope="module")
def schemas():
    return load_schemas()


@pytest.mark.parametrize("uid", dashboards())
def test_a_dashboard_passes_grafanas_schema(uid, schemas):
    assert list(faults(dashboards()[uid], schemas)) == []


@pytest.mark.parametrize("message", MISTAKES)
def test_the_schema_catches_a_mistake(message, schemas):
    board = dashboards()["outlast-training"]
    graph = next(panel for panel in panels(board) if panel["type"] == "timeseries")
    board["panels"] = [graph]
    MISTAKES[message](board, graph)
    assert message in "\n".join(faults(board, schemas))
