"""Jobs that share a cluster with no queue, or through a gang scheduler's PodGroup."""

import pytest

from tests.operator.jobs import container, job
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

NO_HEAD = {"spec": {"nodeSelector": {"no": "node"}}}


def machines(submitted):
    running = (
        pod for pod in submitted.pods("worker") if "deletionTimestamp" not in pod["metadata"]
    )
    return {pod["spec"].get("nodeName") for pod in running} - {None}


def test_two_jobs_on_half_the_gpus_each_take_turns(namespace, nodes_restored):
    namespace.kubectl("cordon", "node1")
    namespace.kubectl("taint", "node", "node3", "for=second:NoSchedule")
    jobs = []
    for name, node in ("first", "node2"), ("second", "node3"):
        worker = container(command=["sleep", "600"])
        worker["spec"]["tolerations"] = [{"key": "for", "value": name}]
        nodes, pods = {"count": 2, "min": 2, "gpusPerNode": 2}, {"head": NO_HEAD, "worker": worker}
        jobs.append(namespace.submit(job(name, nodes=nodes, pods=pods)))
        jobs[-1].skip_preparation()
        wait_until(lambda node=node: machines(jobs[-1]) == {node}, f"a worker on {node}")
    namespace.kubectl("taint", "node", "node3", "for-")

    winner = wait_until(lambda: [each for each in jobs if len(machines(each)) == 2], "a winner")[0]
    jobs.remove(winner)
    assert "GaveWay" in jobs[0].reasons()
    winner.kubectl("delete")
    wait_until(lambda: len(machines(jobs[0])) == 2, "the other's turn")


def test_a_gang_waits_for_its_schedulers_crd_and_then_has_a_pod_group(namespace):
    submitted = namespace.submit(
        job(nodes={"count": 3, "min": 2}, pods={"gang": "volcano", "head": NO_HEAD})
    )
    status = submitted.wait_for("a refusal", lambda status: status["reason"] == "PodsRefused")
    assert status["message"] == "the cluster has no PodGroup of scheduling.volcano.sh/v1beta1"
    assert not submitted.pods()

    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1beta1", "served": True, "storage": True}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {
            "group": "scheduling.volcano.sh",
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }
    namespace.apply(definition)
    try:
        wait_until(lambda: len(submitted.pods("worker")) == 3, "its workers")
        (group,) = namespace.list("podgroups.scheduling.volcano.sh")
        assert group["spec"] == {"minMember": 2}
    finally:
        namespace.kubectl("delete", "crd", definition["metadata"]["name"])
