"""What the chart gives Prometheus. These need helm, and install nothing."""

import json
import shutil

import pytest
from ruamel.yaml import YAML

from outlast_api.launch import METRICS_PORT
from outlast_observability.alerts.rules import RULES_FILE
from tests.cluster.chart import CHART, helm
from tests.cluster.kubectl import CommandError
from tests.operator.world import World

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not shutil.which("helm"), reason="needs helm: make test-cluster"),
]

CRDS = [f"-amonitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]
FILES = [f"-stemplates/{name}.yaml" for name in ("operator", "pod-monitors", "alerts")]


def rendered(*options, **values):
    """By kind and name."""
    given = json.dumps({"image": {"registry": "localhost/dev"}} | values)
    text = helm("template", CHART, "-f", "-", *options, stdin=given)
    objects = filter(None, YAML(typ="safe", pure=True).load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def assert_scrapes(monitor, pod):
    assert pod["metadata"]["labels"].items() >= monitor["spec"]["selector"]["matchLabels"].items()
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    port = {"name": endpoint["port"], "containerPort": METRICS_PORT}
    assert port in pod["spec"]["containers"][0]["ports"]


# With none, the values are as `helm upgrade --reuse-values` has them from before there were any.
@pytest.mark.parametrize("monitoring", [{}, None])
def test_with_the_crds_prometheus_gets_the_pods_and_the_rules(monitoring):
    objects = rendered(*CRDS, *FILES, monitoring=monitoring)
    operator = objects["Deployment", "outlast-operator"]["spec"]["template"]
    world = World().prepare()
    assert_scrapes(objects["PodMonitor", "outlast-operator"], operator)
    assert_scrapes(objects["PodMonitor", "outlast-jobs"], world.pods[world.named("head")[0]])
    assert objects["PodMonitor", "outlast-jobs"]["spec"]["namespaceSelector"] == {"any": True}
    assert "annotations" not in operator["metadata"]
    assert objects["PrometheusRule", "outlast"]["spec"] == YAML(typ="safe").load(RULES_FILE)


@pytest.mark.parametrize("monitoring", [{}, None, {"dashboards": None}])
def test_grafana_gets_the_dashboards_by_default(monitoring):
    objects = rendered("-stemplates/dashboards.yaml", monitoring=monitoring)
    labels = [each["metadata"]["labels"]["grafana_dashboard"] for each in objects.values()]
    assert labels == ["1"] * 3


def test_without_the_crds_the_operator_has_scrape_annotations():
    objects = rendered()
    assert not {kind for kind, _ in objects} & {"PodMonitor", "PrometheusRule"}
    pod = objects["Deployment", "outlast-operator"]["spec"]["template"]
    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(METRICS_PORT)}
    assert pod["metadata"]["annotations"] == scrape


def test_values_reach_the_monitors_and_the_alerts():
    place = {"enabled": True, "namespace": "monitoring", "labels": {"release": "stack"}}
    alerts = {
        "disabled": ["OutlastStraggler"],
        "extraLabels": {"team": "a"},
        "runbookUrl": "https://example.com/runbook",
    }
    monitoring = {"podMonitors": place, "alerts": place | alerts}
    objects = rendered(*FILES[1:], monitoring=monitoring, watchedNamespaces=["a"])
    for each in objects.values():
        assert each["metadata"]["namespace"] == "monitoring"
        assert each["metadata"]["labels"]["release"] == "stack"
    for name, namespace in {"outlast-jobs": "a", "outlast-operator": "outlast"}.items():
        assert objects["PodMonitor", name]["spec"]["namespaceSelector"]["matchNames"] == [namespace]
    (group,) = objects["PrometheusRule", "outlast"]["spec"]["groups"]
    rules = {rule.get("alert"): rule for rule in group["rules"]}
    assert "OutlastStraggler" not in rules
    assert rules["OutlastJobStalled"]["labels"] == {"severity": "critical", "team": "a"}
    link = rules["OutlastJobStalled"]["annotations"]["runbook_url"]
    assert link == "https://example.com/runbook#outlastjobstalled"


def test_helm_refuses_to_disable_an_alert_that_does_not_exist():
    with pytest.raises(CommandError, match="there is no OutlastStalled"):
        rendered(*CRDS, monitoring={"alerts": {"disabled": ["OutlastStalled"]}})
