"""An operator that is killed, upgraded, away or cut off."""

import contextlib
import json
import os
import random
import subprocess
import sys
import threading
import time

import pytest

from outlast_core.output.checks import is_complete
from outlast_core.output.log import RunLog
from outlast_operator.settings import SETTINGS_VARIABLE
from tests.cluster import chart as helm_chart
from tests.cluster.kubectl import CommandError, Namespace, cluster, install_chart, signal_pod
from tests.cluster.relay import Relay
from tests.cluster.training import (
    OFF_THE_SAFE_NODE,
    endless_job,
    history,
    node_counts,
    stop_and_compare,
    text_job,
    wait_for_steps,
)
from tests.operator.jobs import job
from tests.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.long]

HOME = Namespace("outlast")
OPERATOR = "-l", "app.kubernetes.io/name=outlast-operator"


@contextlib.contextmanager
def operator_away():
    HOME.kubectl("scale", "deploy/outlast-operator", "--replicas=0")
    try:
        wait_until(lambda: not HOME.list("pods", *OPERATOR), "the operator to stop")
        yield
    finally:
        HOME.kubectl("scale", "deploy/outlast-operator", "--replicas=1")
        HOME.kubectl("rollout", "status", "deploy/outlast-operator")


@contextlib.contextmanager
def operator_killed_at_random(look):
    """`look` is called about twice a second meanwhile. Yields the list of killed pods."""
    done, killed, dice = threading.Event(), [], random.Random(0)

    def kill():
        for pod in HOME.list("pods", *OPERATOR, "--field-selector", "status.phase=Running"):
            with contextlib.suppress(CommandError):  # an upgrade may have ended it
                signal_pod(pod, "KILL")
                killed.append(pod["metadata"]["name"])
                # Or the kubelet would restart it ever more slowly.
                HOME.kubectl("delete", "pod", killed[-1])

    def repeat(action, pause):
        while not done.wait(pause()):
            action()

    duties = (kill, lambda: dice.uniform(4, 16)), (look, lambda: 0.5)
    threads = [threading.Thread(target=repeat, args=duty) for duty in duties]
    for thread in threads:
        thread.start()
    try:
        yield killed
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_kills_and_an_upgrade_of_the_operator_do_not_touch_a_job(namespace, bucket, tmp_path):
    resource = endless_job(bucket, "untouched", {"worker": OFF_THE_SAFE_NODE}, count=2, min=1)
    listings = []
    try:
        with operator_killed_at_random(lambda: listings.append(namespace.list("pods"))) as killed:
            submitted = namespace.submit(resource)
            before = wait_for_steps(submitted, nodes=2)
            first = submitted.pod_names()
            helm_chart.upgrade({"pods": {"image": "localhost/newer:2"}})
            assert wait_for_steps(submitted, nodes=2)["attempt"] == before["attempt"]
            assert submitted.pod_names() == first

            # The pod of the lost node then stays Terminating, whatever the operator does.
            lost = submitted.worker_on("node3")["metadata"]["name"]
            namespace.kubectl("patch", "pod", lost, "-p", '{"metadata":{"finalizers":["a/hold"]}}')
            cluster("kill-node", 3)
            try:
                wait_for_steps(submitted, nodes=1)
                wait_until(lambda: submitted.pod_names() - first, "a pod in its place")
            finally:
                cluster("start-node", 3)
                namespace.kubectl("patch", "pod", lost, "-p", '{"metadata":{"finalizers":null}}')
            wait_for_steps(submitted, nodes=2)
            steps = stop_and_compare(submitted, resource, tmp_path)
    finally:
        install_chart("localhost/dev")

    assert len(killed) >= 5
    assert node_counts(steps)[-3:] == [2, 1, 2]
    assert steps[-1]["attempt"] == before["attempt"] + 2
    seen = {pod["metadata"]["name"]: pod["spec"] for pods in listings for pod in pods}
    assert len(seen) == 4
    assert len({spec["containers"][0]["image"] for spec in seen.values()}) == 1
    for pods in listings:
        assert sum("deletionTimestamp" not in pod["metadata"] for pod in pods) <= 3
    assert not namespace.list("pods,services,networkpolicies")


def test_a_job_that_finished_unseen_and_lost_its_pods_takes_no_further_step(namespace, bucket):
    resource = text_job(bucket, "unseen", 1000, data={"validation": None})
    output, submitted = resource["spec"]["output"], namespace.submit(resource)
    wait_until(lambda: len(submitted.pods()) == 2, "its pods")
    with operator_away():
        while not is_complete(RunLog(output)):
            assert {pod["status"]["phase"] for pod in submitted.pods()} <= {"Pending", "Running"}
            time.sleep(1)
        steps, epoch = history(output), RunLog(output).epoch
        namespace.kubectl("delete", "pods", "--all")
    status = submitted.wait_for("the end", lambda status: status["phase"] == "Succeeded")
    submitted.wait_until_pods_are_gone()
    assert (history(output), RunLog(output).epoch, status["step"]) == (steps, epoch, 1000)


@pytest.mark.parametrize("operator", [contextlib.nullcontext, operator_away], ids=["up", "away"])
def test_a_namespace_with_a_running_job_goes_and_its_checkpoint_stays(operator, namespace, bucket):
    doomed = Namespace(f"{namespace.name}-doomed").create()
    (secret,) = namespace.list("secrets")
    doomed.apply(secret | {"metadata": {"name": "s3"}})
    resource = endless_job(bucket, "doomed", count=1)
    status = wait_for_steps(doomed.submit(resource), nodes=1)
    with operator():
        doomed.kubectl("delete", "namespace", doomed.name, "--wait=false")
        doomed.kubectl("wait", "--for=delete", "namespace", doomed.name, "--timeout=280s")
    output = resource["spec"]["output"]
    assert max(RunLog(output).checkpoints).step == history(output)[-1]["step"] >= status["step"]


def test_a_job_is_picked_up_after_every_connection_has_gone_silent(namespace, tmp_path):
    """The operator runs beside the test, as the chart's service account, behind a relay."""
    config = json.loads(HOME.kubectl("config", "view", "--raw", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": HOME.kubectl("create", "token", "outlast-operator")}
    server = config["clusters"][0]["cluster"]
    settings = helm_chart.settings(HOME.list("deployments")[0]["spec"]["template"])

    def wait_until_seen(name):
        namespace.submit(job(name, suspend=True)).wait_for("a status", bool, timeout=90)

    with operator_away(), Relay(server["server"]) as relay:
        server["server"] = relay.url
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        environment = {
            "KUBECONFIG": str(tmp_path / "kubeconfig"),
            SETTINGS_VARIABLE: settings.model_dump_json(),
        }
        command = sys.executable, "-m", "outlast_operator"
        with subprocess.Popen(command, env=os.environ | environment) as operator:
            try:
                wait_until_seen("before")
                assert relay.silence() >= 5  # the watches of three kinds, pods and nodes
                wait_until_seen("after")
                assert operator.poll() is None
            finally:
                operator.kill()
