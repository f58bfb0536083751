"""The ConfigMaps for Grafana's sidecar."""

import json

import pytest
from ruamel.yaml import YAML

from tests.cluster.chart import CHART, helm
from tests.observability.dashboards.queries import dashboards

pytestmark = pytest.mark.cluster


def config_maps(**wanted):
    values = {"image": {"registry": "localhost/dev"}, "monitoring": {"dashboards": wanted}}
    objects = YAML(typ="safe").load_all(
        helm("template", CHART, "-f", "-", stdin=json.dumps(values))
    )
    return [each for each in objects if each and each["metadata"]["name"].endswith("-dashboard")]


def test_each_dashboard_reaches_the_sidecar_unchanged():
    maps = config_maps()
    files = {name: json.loads(text) for each in maps for name, text in each["data"].items()}
    assert files == {f"{uid}.json": board for uid, board in dashboards().items()}
    assert {each["metadata"]["labels"]["grafana_dashboard"] for each in maps} == {"1"}
    assert {each["metadata"]["namespace"] for each in maps} == {"outlast"}


def test_the_values_place_label_and_annotate_them():
    folder = {"grafana_folder": "Training"}
    first, *_ = config_maps(namespace="monitoring", labels={"team": "ml"}, annotations=folder)
    assert first["metadata"]["namespace"] == "monitoring"
    assert first["metadata"]["labels"]["team"] == "ml"
    assert first["metadata"]["annotations"] == folder


def test_they_can_be_left_out():
    assert config_maps(enabled=False) == []
