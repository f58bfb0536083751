"""Planned changes and faults of nodes, each ending with the result of an unbroken run."""

import pytest

from outlast_api.launch import AGENT_MODULE
from tests.cluster.kubectl import Namespace, cluster, signal_pod
from tests.cluster.training import (
    assert_no_step_repeated,
    endless_job,
    history,
    node_counts,
    scrape,
    stop_and_compare,
    wait_for_steps,
)
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

REPEATED = "outlast_repeated_steps_total"


def agents_on(node):
    commands = cluster("node-exec", node, "ps", "-eo", "args=").splitlines()
    return sum(command.endswith(AGENT_MODULE) for command in commands)


def trains(pod):
    """A spare has taken no snapshot, and holds no copy."""
    kubectl = Namespace(pod["metadata"]["namespace"]).kubectl
    find = "find", "/dev/shm/outlast", "-type", "f", "-size", "+100k"
    return bool(kubectl("exec", pod["metadata"]["name"], "--", *find))


@pytest.mark.long
def test_a_drain_and_scaling_repeat_no_step(namespace, bucket, nodes_restored, tmp_path):
    resource = endless_job(bucket, "planned", count=2)
    submitted = namespace.submit(resource)
    wait_for_steps(submitted, nodes=2)
    submitted.kubectl("scale", "--replicas=1")
    wait_for_steps(submitted, nodes=1)
    submitted.kubectl("scale", "--replicas=2")
    wait_for_steps(submitted, nodes=2)

    # The replacement then finds no node, and the head's is not the one that is drained.
    taken = {pod["spec"]["nodeName"] for pod in submitted.pods("worker")}
    namespace.kubectl("cordon", *{"node1", "node2", "node3"} - taken)
    namespace.kubectl("drain", max(taken), "--delete-emptydir-data", "--timeout=120s")
    status = wait_for_steps(submitted, nodes=1)

    assert scrape(submitted)[REPEATED] == 0
    assert (status["attempt"], status["ledger"]["lost"]) == (4, [])
    assert not submitted.reasons() & {"NodeLost", "RankFailed", "SnapshotLost"}
    assert node_counts(assert_no_step_repeated(submitted, resource, tmp_path)) == [2, 1, 2, 1]


@pytest.mark.long
def test_a_partitioned_node_that_comes_back_changes_nothing(namespace, bucket, tmp_path):
    resource = endless_job(bucket, "partitioned", count=3)
    output = resource["spec"]["output"]
    submitted = namespace.submit(resource)
    wait_for_steps(submitted, nodes=3)
    cut_off = submitted.worker_on("node3")["metadata"]["name"]

    cluster("partition", 3)
    try:
        wait_for_steps(submitted, nodes=2)
        status = submitted.wait_for("the lost pod", lambda status: status["ledger"]["lost"])
        assert status["ledger"]["lost"] == [cut_off]
        before, repeated = history(output), scrape(submitted)[REPEATED]
        assert agents_on(3) == 1  # still running, with its old snapshots
    finally:
        cluster("heal", 3)
    # One more attempt, in which the job grows onto the pod that replaces it.
    assert wait_for_steps(submitted, nodes=3)["attempt"] == status["attempt"] + 1
    assert submitted.worker_on("node3")["metadata"]["name"] != cut_off
    wait_until(lambda: agents_on(3) == 1, "the old agent to be killed")

    assert scrape(submitted)[REPEATED] == repeated
    steps = stop_and_compare(submitted, resource, tmp_path)
    assert steps[: len(before)] == before
    assert node_counts(steps) == [3, 2, 3]


@pytest.mark.long
def test_a_spare_takes_the_place_of_a_frozen_node(namespace, bucket, tmp_path):
    resource = endless_job(bucket, "spare", count=2, min=2, spares=1)
    submitted = namespace.submit(resource)
    status = wait_for_steps(submitted, nodes=2)

    def wait_for_a_spare():
        submitted.wait_for("a spare", lambda _: scrape(submitted)["outlast_spare_nodes"] == 1)

    wait_for_a_spare()
    frozen = next(pod for pod in submitted.pods("worker") if trains(pod))
    signal_pod(frozen, "STOP")
    submitted.wait_for("a new attempt", lambda now: now["attempt"] > status["attempt"])
    status = wait_for_steps(submitted, nodes=2)
    assert status["ledger"]["nextPod"] == 4  # it has needed no new pod

    submitted.wait_for("the frozen pod to be given up", lambda now: now["ledger"]["lost"])
    wait_for_a_spare()
    after = submitted.status()
    assert after["ledger"]["lost"] == [frozen["metadata"]["name"]]
    assert after["attempt"] == status["attempt"]
    assert {"NodeLost", "PodSilent"} <= submitted.reasons()
    assert node_counts(stop_and_compare(submitted, resource, tmp_path)) == [2]
