"""The pods that the operator makes, and jobs whose pods cannot start."""

import json
import time

import pytest

from tests.cluster.kubectl import ROOT, Job
from tests.operator.jobs import container, job
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

UNPLACEABLE = {role: {"spec": {"nodeSelector": {"no": "node"}}} for role in ("head", "worker")}


@pytest.fixture
def no_node_for_a_head(namespace):
    namespace.kubectl("cordon", "node1")
    yield
    namespace.kubectl("delete", "outlast", "--all", "--cascade=foreground")
    namespace.kubectl("uncordon", "node1")


def test_the_67b_makes_64_pods_that_each_ask_for_8_gpus(namespace, no_node_for_a_head):
    """Its head must not run, or it would look for the example's buckets."""
    namespace.kubectl("apply", "-f", ROOT / "examples/pretrain-67b.yaml")
    submitted = Job(namespace, "deepseek-67b")
    status = submitted.wait_for("its head", lambda status: status["reason"] == "Unschedulable")
    assert (status["workerPods"], len(submitted.pods())) == (0, 1)
    submitted.skip_preparation()
    submitted.wait_for("64 pods", lambda status: status["workerPods"] == 64)
    workers = submitted.pods("worker")
    assert len(workers) == 64
    for pod in workers:
        (resources,) = (each["resources"] for each in pod["spec"]["containers"])
        assert (
            resources["requests"]["nvidia.com/gpu"] == resources["limits"]["nvidia.com/gpu"] == "8"
        )
    assert len(submitted.pods("head")) == 1

    status = submitted.wait_for("the cause", lambda status: status["reason"] == "Unschedulable")
    assert status["phase"] == "Pending"
    assert "fits on no node" in status["message"]
    assert "deepseek-67b" in namespace.kubectl("get", "outlast")


def test_children_follow_the_job_through_scaling_and_deletion(namespace):
    name = "7b.run-" + "x" * 56
    submitted = namespace.submit(job(name, nodes={"count": 3}, pods=UNPLACEABLE))
    names = set()
    for count in 3, 1, 2:
        submitted.kubectl("scale", f"--replicas={count}")
        wait_until(lambda n=count: len(submitted.pods("worker")) == n, f"{count} workers")
        names |= {pod["metadata"]["name"] for pod in submitted.pods("worker")}
    assert len(names) == 4

    kinds = "pods,services,secrets,networkpolicies"
    assert {each["kind"] for each in namespace.list(kinds)} == {
        "Pod",
        "Service",
        "Secret",
        "NetworkPolicy",
    }
    assert "finalizers" not in namespace.list("outlast")[0]["metadata"]
    submitted.kubectl("delete")
    wait_until(lambda: not namespace.list(kinds), "the children to go")


def test_workers_leave_a_quarantined_node_and_one_with_notice(namespace, nodes_restored):
    idle = container(command=["sleep", "600"])
    pods = {"head": UNPLACEABLE["head"], "worker": idle}
    submitted = namespace.submit(job(nodes={"count": 2, "spares": 1}, pods=pods))

    def wait_for_workers_on(*nodes):
        def placed():
            found = [pod["spec"].get("nodeName") for pod in submitted.pods("worker")]
            return len(found) == 3 and set(found) <= set(nodes)

        wait_until(placed, f"three workers on {nodes}", 60)

    def quarantine(*nodes):
        until = int(time.time()) + 3600
        listed = [{"machine": node, "why": "it hung", "until": until} for node in nodes]
        patch = json.dumps({"status": {"quarantined": listed}})
        submitted.kubectl("patch", "--subresource=status", "--type=merge", "-p", patch)

    wait_for_workers_on("node1", "node2", "node3")
    quarantine("node1", "node2")
    wait_for_workers_on("node3")
    namespace.kubectl("taint", "node", "node3", "aws-node-termination-handler/spot-itn:NoSchedule")
    wait_for_workers_on(None)
    quarantine("node1")
    wait_for_workers_on("node2")
    assert submitted.reasons() == {"PodQuarantined", "NodeTerminating", "Unschedulable"}
    assert submitted.status()["ledger"]["failures"] == 0


def test_what_the_schema_cannot_see_fails_the_job_before_any_pod(namespace):
    cases = {
        "spec.output: /tmp/x would vanish with the pods": job("vanishing", output="/tmp/x"),
        'unknown field "spec.nodeSelectr"': job(
            "misspelt", pods={"head": {"spec": {"nodeSelectr": {"a": "b"}}}}
        ),
    }
    for message, resource in cases.items():
        submitted = namespace.submit(resource)
        submitted.kubectl("wait", "--for=condition=Failed", "--timeout=30s")
        assert message in submitted.status()["message"]
        assert [event["reason"] for event in submitted.events()] == ["Failed"]
    assert not namespace.list("events", "--field-selector", "involvedObject.kind=Pod")
    assert not namespace.list("pods")


def test_pods_that_can_never_start_fail_the_job(namespace):
    crash = container(command=["sh", "-c", "echo no Ray in here; exit 3"])
    never_pull = container(imagePullPolicy="Never")
    missing = {"image": "localhost/missing:1", "head": never_pull, "worker": never_pull}
    cases = {
        "cannot pull localhost/missing:1": namespace.submit(job("image", pods=missing)),
        'secret "absent" not found': namespace.submit(
            job("secret", pods={"credentialsSecret": "absent"})
        ),
        "exited with code 3: no Ray in here": namespace.submit(
            job("crash", pods={"head": crash, "worker": crash})
        ),
    }
    for message, submitted in cases.items():
        status = submitted.wait_to_fail()
        assert message in status["message"]
        assert status["ledger"]["nextPod"] <= 12
        submitted.wait_until_pods_are_gone()


def test_a_quota_holds_the_job_until_it_is_lifted(namespace):
    namespace.kubectl("create", "quota", "small", "--hard=pods=2")
    wait_until(lambda: namespace.list("quota")[0].get("status"), "the quota to count")
    submitted = namespace.submit(job(nodes={"count": 2}, pods=UNPLACEABLE))
    status = submitted.wait_for("a refusal", lambda status: status["reason"] == "PodsRefused")
    assert "exceeded quota: small" in status["message"]
    assert "PodsRefused" in submitted.reasons()
    namespace.kubectl("delete", "quota", "small")
    submitted.wait_for("both workers", lambda status: status["workerPods"] == 2)
