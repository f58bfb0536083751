"""A real Prometheus finds and scrapes the operator and its jobs, through their failures."""

import math
import os
import time
from itertools import pairwise
from statistics import median

import pytest

from outlast_core import storage
from outlast_operator.merging import merge
from tests.cluster.kubectl import ROOT, cluster, signal_pod
from tests.cluster.training import endless_job, history, scrape, text_job, wait_for_steps
from tests.observability.dashboards.queries import queries
from tests.operator.jobs import job
from tests.prometheus import Prometheus
from tests.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.long]

# The steps that a killed head had not stored yet count as lost, though the history gets them back.
# It stores them 5 s after its last write has ended, and may die during the next.
UNSTORED_SECONDS = 10


@pytest.fixture
def prometheus(chart, prometheus_tools, tmp_path):
    """It finds pods by their annotations, as the usual configurations do."""
    annotation = "__meta_kubernetes_pod_annotation_prometheus_io_"
    pods = {"role": "pod", "kubeconfig_file": f"{os.environ['CLUSTER_STATE']}/kubeconfig"}
    relabelling = [
        {"source_labels": [f"{annotation}scrape"], "regex": "true", "action": "keep"},
        {
            "source_labels": ["__meta_kubernetes_pod_ip", f"{annotation}port"],
            "separator": ":",
            "target_label": "__address__",
        },
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
        {"source_labels": ["__meta_kubernetes_pod_node_name"], "target_label": "node"},
    ]
    config = {"job_name": "pods", "kubernetes_sd_configs": [pods], "relabel_configs": relabelling}
    rules = (ROOT / "observability/rules").iterdir()
    with Prometheus(prometheus_tools, tmp_path / "prometheus", [config], rules, "2s") as server:
        yield server


def samples(prometheus, selector):
    """Every scraped value by its time, whichever head it came from."""
    found = prometheus.api("query", query=f"{selector}[1h]")["result"]
    return dict(sorted((at, float(value)) for each in found for at, value in each["values"]))


def without_data(prometheus, submitted, since):
    span = math.ceil(time.time() - since)
    wanted = queries(submitted.namespace.name, submitted.kind, submitted.name, 2, 2, span)
    return {
        query.title
        for query in wanted
        if not prometheus.query_range(query.promql, since, time.time(), step=2)
    }


def gaps_between_attempts(steps):
    pairs = [(b["attempt"] != a["attempt"], b["time"] - a["time"]) for a, b in pairwise(steps)]
    usual = median(seconds for _, seconds in pairs)
    return [seconds - usual for between, seconds in pairs if between]


@pytest.mark.timeout(900)
def test_a_job_is_followed_through_the_loss_of_a_node_and_of_its_head(
    prometheus, namespace, bucket
):
    since = time.time()
    sources = [{"name": name, "uri": f"{bucket}/data/{name}"} for name in ("train", "valid")]
    changes = {
        "data": {"sources": sources, "validation": sources[1:]},
        "training": {"validationEvery": 50, "validationSamples": 8},
        "checkpoint": {"maxInterval": "10s"},
    }
    resource = merge(endless_job(bucket, "watched", count=3), {"spec": changes})
    failed = namespace.submit(job("refused", output="/tmp/vanishing"))
    submitted = namespace.submit(resource)
    own = f'job_namespace="{namespace.name}", job_name="watched"'

    def values(metric, labels=""):
        return samples(prometheus, f"outlast_{metric}{{{own}, {labels}}}")

    wait_for_steps(submitted, nodes=3)
    cluster("kill-node", 3)
    try:
        wait_for_steps(submitted, nodes=2)
    finally:
        cluster("start-node", 3)
    attempt = wait_for_steps(submitted, nodes=3)["attempt"]
    wait_until(lambda: any(values("lost_seconds_total", 'cause="resize"').values()), "a resize")
    signal_pod(*submitted.pods("head"), "KILL")
    submitted.wait_for("a new head", lambda status: status.get("attempt", 0) > attempt)
    step = wait_for_steps(submitted, nodes=3)["step"]
    submitted.wait_for("a checkpoint", lambda status: status["checkpointStep"] > step)
    failed.wait_to_fail()

    # Only a rollback would give this one.
    assert without_data(prometheus, submitted, since) == {"annotation: Rollbacks"}
    assert {rule["health"] for rule in prometheus.rules()} == {"ok"}
    assert {alert["labels"]["job_name"] for alert in prometheus.alerts().values()} == {"refused"}
    last = scrape(submitted)
    assert {"outlast_source_loss/train", "outlast_source_loss/valid"} < last.keys()
    assert "outlast_interruption_time_seconds/node/node3" in last
    failures = {name: count for name, count in last.items() if "failures_total" in name and count}
    assert failures == {"outlast_failures_total/node": 1, "outlast_failures_total/head": 1}

    submitted.kubectl("delete")
    submitted.wait_until_pods_are_gone()
    wait_until(lambda: not prometheus.query(f'{{__name__=~"outlast_.*", {own}}}'), "no series")

    steps, step_at = history(resource["spec"]["output"]), values("step")
    for metric, key in ("loss", "loss"), ("gradient_norm", "gradNorm"):
        scraped = values(metric)
        assert 20 < len(scraped) < len(steps) / 4
        stored = [steps[int(step_at[at]) - 1][key] for at in scraped]
        assert list(scraped.values()) == pytest.approx(stored, rel=1e-4)
        highest = max(step[key] for step in steps[: int(max(step_at.values()))])
        assert max(values(f"peak_{metric}").values()) == pytest.approx(highest, rel=1e-4)

    causes = "node", "resize", "head"
    for cause, gap in zip(causes, gaps_between_attempts(steps), strict=True):
        lost = list(values("lost_seconds_total", f'cause="{cause}"').values())
        print(f"lost to {cause}: {lost[-1]:.2f} s by Prometheus, {gap:.2f} s by the history")
        assert lost == sorted(lost)
        assert gap - 1 < lost[-1] < gap + 1 + UNSTORED_SECONDS * (cause == "head")


def test_a_dpo_job_has_its_panels_and_its_series_end_with_it(prometheus, namespace, bucket, shared):
    since = time.time()
    pairs = (shared / "data/preference/oasst_zh.messages.jsonl").read_bytes().splitlines(True)
    storage.write(f"{bucket}/pairs.jsonl", b"".join(pairs[:64]))
    sources = [{"uri": f"{bucket}/pairs.jsonl"}]
    namespace.submit(text_job(bucket, "base", steps=5, nodes={"count": 1}))
    resource = text_job(
        bucket,
        "dpo",
        steps=200,
        nodes={"count": 1},
        model={
            "shape": None,
            "tokenizer": None,
            "fromJob": {"kind": "PretrainJob", "name": "base"},
        },
        data={"sources": sources, "validation": sources, "sequenceLength": 256},
        training={"validationEvery": 50},
    )
    submitted = namespace.submit(resource | {"kind": "DPOJob"})
    submitted.wait_for("the end", lambda status: status["phase"] == "Succeeded", timeout=400)

    dpo, other = ({query.title for query in queries("", kind, "")} for kind in ("DPOJob", "SFTJob"))
    assert (of_dpo := dpo - other)
    assert not of_dpo & without_data(prometheus, submitted, since)
    series = f'{{__name__=~"outlast_.*", job_namespace="{namespace.name}"}}'
    wait_until(lambda: not prometheus.query(series), "no series")
