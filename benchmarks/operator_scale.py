"""What 10 and 100 jobs of 20 pods cost the operator, against the test cluster's API server.

    tests/cluster/run.sh -s benchmarks/operator_scale.py

The operator is the chart's own pod. No container runs for the jobs: see `simulated_pods`.
"""

import json
import time
from statistics import median

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.simulated_pods import SimulatedPods
from tests.cluster.conftest import chart, namespace  # noqa: F401
from tests.cluster.kubectl import Namespace
from tests.operator.jobs import job
from tests.waiting import wait_until

WORKERS = 19
IDLE_SECONDS = 70  # longer than the operator's rereading of each job
LOSSES = 5
HOME = Namespace("outlast")
WRITTEN = {"pretrainjobs", "pods", "events", "secrets", "services", "networkpolicies"}


def operator_file(path):
    return HOME.kubectl("exec", "deploy/outlast-operator", "--", "cat", f"/proc/1/{path}")


def cpu_seconds():
    user, system = operator_file("stat").rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / 100


def peak_mebibytes():
    return round(int(operator_file("status").partition("VmHWM:")[2].split()[0]) / 1024)


def writes():
    """By anyone, to the kinds that the operator may write."""
    families = text_string_to_metric_families(HOME.kubectl("get", "--raw", "/metrics"))
    (requests,) = (each for each in families if each.name == "apiserver_request")
    return sum(
        sample.value
        for sample in requests.samples
        if sample.labels["resource"] in WRITTEN
        and sample.labels["verb"] not in ("GET", "LIST", "WATCH", "CONNECT")
    )


def all_train(namespace):  # noqa: F811
    nodes = namespace.kubectl("get", "pretrainjobs", "-o", "jsonpath={.items[*].status.nodes}")
    return set(nodes.split()) == {str(WORKERS)}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("jobs", [10, 100])
def test_scale(jobs, namespace):  # noqa: F811
    HOME.kubectl("rollout", "restart", "deploy/outlast-operator")
    HOME.kubectl("rollout", "status", "deploy/outlast-operator")
    unscheduled = {"spec": {"schedulerName": "simulated"}}
    spec = {"nodes": {"count": WORKERS}, "pods": {"head": unscheduled, "worker": unscheduled}}
    figures = {"jobs": jobs, "pods": jobs * (WORKERS + 1), "emptyMiB": peak_mebibytes()}
    with SimulatedPods(namespace.name, lone_pods=LOSSES) as cluster:
        cpu, start = cpu_seconds(), time.monotonic()
        for number in range(jobs):
            cluster.create_job(job(f"job-{number}", **spec))
        figures["createSeconds"] = cluster.time_of_pod(figures["pods"]) - start
        figures["createCpuSeconds"] = cpu_seconds() - cpu

        cluster.start_pods()
        wait_until(lambda: all_train(namespace) or time.sleep(1), "all jobs to train", 600)
        time.sleep(10)  # for the last paced statuses
        cpu, before = cpu_seconds(), writes()
        time.sleep(IDLE_SECONDS)
        figures["idleCores"] = (cpu_seconds() - cpu) / IDLE_SECONDS
        figures["idleWrites"] = writes() - before

        reactions = []
        for loss in range(LOSSES):
            start = time.monotonic()
            cluster.lose_node(loss)
            reactions.append(cluster.time_of_pod(figures["pods"] + loss + 1) - start)
        figures |= {"reactSeconds": median(reactions), "slowestReactSeconds": max(reactions)}
        figures["peakMiB"] = peak_mebibytes()
    print("\n" + json.dumps({name: round(value, 3) for name, value in figures.items()}))
    assert figures["idleWrites"] == 0
