"""The generated files: current, in the chart, and laid out soundly."""

import re
from collections import Counter
from itertools import product

import pytest

from outlast_observability.dashboards.__main__ import files
from outlast_observability.dashboards.promql import JOB
from tests.observability.dashboards.queries import FOLDER, dashboards, panels

each_dashboard = pytest.mark.parametrize("board", dashboards().values(), ids=dashboards())


@pytest.mark.parametrize("folder", [FOLDER, FOLDER.parents[1] / "helm/outlast/dashboards"])
def test_the_files_are_current(folder):
    found = {path.name: path.read_text() for path in folder.iterdir()}
    stale = sorted({name for name, _ in found.items() ^ files().items()})
    assert stale == [], "run `make generate`"


def test_a_misspelt_metric_stops_the_generator():
    with pytest.raises(KeyError, match="gradient_nrom"):
        JOB.now("gradient_nrom")


@each_dashboard
def test_panels_fill_the_grid_without_overlap(board):
    rows = [panel for panel in board["panels"] if panel["type"] == "row"]
    boxes = [panel["gridPos"] for panel in (*rows, *panels(board))]
    cells = Counter(
        cell
        for box in boxes
        for cell in product(*(range(box[at], box[at] + box[size]) for at, size in ("xw", "yh")))
    )
    height = max(box["y"] + box["h"] for box in boxes)
    assert cells == Counter(product(range(24), range(height)))


@each_dashboard
def test_a_legend_names_only_labels_that_its_query_keeps(board):
    for panel in panels(board):
        for target in panel["targets"]:
            kept = re.findall(r'by \(([^)]*)\)|vector\(0\), "(\w+)"', target["expr"])
            labels = {label for pair in kept for label in "".join(pair).split(", ")}
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels, panel["title"]


def test_a_tables_links_set_every_variable_of_their_dashboard():
    boards = dashboards()
    urls = {
        link["url"]
        for panel in panels(boards["outlast-cluster"])
        for override in panel["fieldConfig"]["overrides"]
        for each in override["properties"]
        if each["id"] == "links"
        for link in each["value"]
    }
    assert len(urls) == 2
    for url in urls:
        wanted = boards[re.match(r"/d/([\w-]+)\?", url)[1]]["templating"]["list"]
        given = re.findall(r"var-(\w+)=", url) + re.findall(r"{(\w+):queryparam}", url)
        assert set(given) == {variable["name"] for variable in wanted}
