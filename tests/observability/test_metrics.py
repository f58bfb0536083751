import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outlast_observability import metrics_reference
from outlast_observability.exposition import definitions, render
from outlast_observability.metrics import JOB_LABELS, JOB_TABLES, TABLES, Learning, Operator

# Prometheus's own, and those that the usual Kubernetes scrape configurations add.
TARGET_LABELS = {"job", "instance", "namespace", "pod", "container", "node", "endpoint", "service"}
JOB = dict(zip(JOB_LABELS, ("team", "PretrainJob", "base"), strict=True))


def filled(table):
    metrics = definitions(table).items()
    return table(**{field: {each.labels: 1} if each.labels else 1 for field, each in metrics})


@pytest.mark.parametrize(("tables", "labels"), [(JOB_TABLES, JOB), ([Operator], {})])
def test_promtool_accepts_every_metric(tables, labels, prometheus_tools):
    text = render(map(filled, tables), labels)
    command = prometheus_tools / "promtool", "check", "metrics"
    done = subprocess.run(command, input=text, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    families = text_string_to_metric_families(text.decode())
    served = [(family.type, sample.name) for family in families for sample in family.samples]
    assert served == [(m.kind, m.name) for table in tables for m in definitions(table).values()]


def test_no_name_is_used_twice_and_no_label_clashes():
    metrics = [metric for table in TABLES for metric in definitions(table).values()]
    assert len({metric.name for metric in metrics}) == len(metrics)
    assert not TARGET_LABELS & {*JOB_LABELS, *(label for m in metrics for label in m.labels)}


def test_a_users_text_stays_a_labels_value():
    name = 'a"} 1\nforged{b="\\中'
    text = render([Learning(step=1, source_loss={name: 2})], JOB).decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert [sample.labels for sample in samples] == [JOB, JOB | {"source": name}]


def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs/metrics.md"
    assert page.read_text(encoding="utf-8") == metrics_reference.render(), "run make generate"
