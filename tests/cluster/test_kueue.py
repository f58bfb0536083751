"""Jobs in a queue of a real Kueue, whose checkout KUEUE names."""

import os
from pathlib import Path

import pytest

from outlast_operator.merging import merge
from tests.cluster import kueue
from tests.cluster.kubectl import cluster, node_number
from tests.cluster.training import (
    OFF_THE_SAFE_NODE,
    assert_no_step_repeated,
    endless_job,
    node_counts,
    stop_and_compare,
    wait_for_steps,
)
from tests.operator.jobs import container, job
from tests.waiting import wait_until

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.long,
    pytest.mark.skipif("KUEUE" not in os.environ, reason="needs Kueue: see docs/sharing.md"),
]

# The jobs train on CPUs, but ask for the cluster's stand-in GPUs, of which the queue has two.
GPU = container(resources={"limits": {"nvidia.com/gpu": "1"}})


@pytest.fixture
def queue(namespace, tmp_path):
    quotas = {"cpu": "9", "memory": "90Gi", "nvidia.com/gpu": "2"}
    resources = [{"name": name, "nominalQuota": quota} for name, quota in quotas.items()]
    flavors = [{"name": "any", "resources": resources}]
    spec = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": list(quotas), "flavors": flavors}],
    }
    with kueue.running(Path(os.environ["KUEUE"]), namespace, tmp_path):
        namespace.apply(kueue.resource("ResourceFlavor", "any"))
        namespace.apply(kueue.resource("WorkloadPriorityClass", "high", value=100))
        namespace.apply(kueue.resource("ClusterQueue", namespace.name, spec=spec))
        namespace.apply(kueue.resource("LocalQueue", "team", spec={"clusterQueue": namespace.name}))
        yield
        namespace.kubectl("delete", "outlast", "--all")
        wait_until(lambda: not namespace.list("pods,workloads"), "the quota to be given back")


def submit(namespace, resource, priority=None):
    labels = {"kueue.x-k8s.io/queue-name": "team"}
    labels |= {"kueue.x-k8s.io/priority-class": priority} if priority else {}
    return namespace.submit(resource | {"metadata": resource["metadata"] | {"labels": labels}})


def placed(submitted):
    return sum("nodeName" in pod["spec"] for pod in submitted.pods())


def gang_workload(submitted):
    name = submitted.status()["ledger"]["gang"]["name"]
    (found,) = submitted.namespace.list("workloads", "--field-selector", f"metadata.name={name}")
    conditions = {each["type"]: each for each in found["status"]["conditions"]}
    return found["metadata"]["uid"], conditions["Admitted"], conditions.get("Evicted")


def test_a_job_waits_is_preempted_and_resumes_with_no_step_lost(queue, namespace, bucket, tmp_path):
    idle = container(command=["sleep", "600"])
    pods = {"head": idle, "worker": merge(idle, GPU)}
    other = job("other", nodes={"count": 2, "min": 2}, pods=pods)
    resource = endless_job(bucket, "low", {"worker": GPU}, count=2, min=2)

    first = submit(namespace, other)
    wait_until(lambda: placed(first) == 3, "its nodes")
    submitted = submit(namespace, resource)
    submitted.wait_for("the queue", lambda status: status["reason"] == "Queued")
    assert not placed(submitted)
    first.edit(suspend=True)
    before = wait_for_steps(submitted, nodes=2)

    urgent = submit(namespace, other | {"metadata": {"name": "urgent"}}, priority="high")
    submitted.wait_for("the queue", lambda status: status["reason"] == "Queued")
    wait_until(lambda: placed(urgent) == 3, "its nodes")
    assert "Preempted" in submitted.reasons()
    urgent.kubectl("delete")
    status = wait_for_steps(submitted, nodes=2)
    assert (status["attempt"], status["ledger"]["failures"]) == (before["attempt"] + 1, 0)
    assert_no_step_repeated(submitted, resource, tmp_path)


def test_a_lost_node_and_an_eviction_send_no_job_to_the_queue(queue, namespace, bucket, tmp_path):
    """The gang has one worker, and a rival waits for any quota that it lets go of."""
    pods = {"worker": merge(GPU, OFF_THE_SAFE_NODE)}
    resource = endless_job(bucket, "elastic", pods, count=2, min=1)
    submitted = submit(namespace, resource)
    wait_for_steps(submitted, nodes=2)
    rival = submit(namespace, job("rival", pods={"worker": GPU}))
    rival.wait_for("the queue", lambda status: status["reason"] == "Queued")
    admitted = gang_workload(submitted)

    def member():
        workers = submitted.pods("worker")
        (pod,) = (
            pod for pod in workers if "training.outlast.dev/gang" in pod["metadata"]["labels"]
        )
        return pod

    lost = member()
    cluster("kill-node", node_number(lost))
    try:
        submitted.wait_for("the lost pod", lambda status: status["ledger"]["lost"])
        wait_for_steps(submitted, nodes=1)
    finally:
        cluster("start-node", node_number(lost))
    wait_for_steps(submitted, nodes=2)
    namespace.kubectl("delete", "pod", member()["metadata"]["name"])
    wait_for_steps(submitted, nodes=2)

    assert gang_workload(submitted) == admitted
    assert rival.status()["reason"] == "Queued"
    rival.kubectl("delete")
    assert node_counts(stop_and_compare(submitted, resource, tmp_path))[-5:] == [2, 1, 2, 1, 2]
