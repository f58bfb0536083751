"""Jobs that are suspended, changed, limited, retried and evicted, and lose no step by it."""

import json

import pytest

from outlast_core.output.log import RunLog
from tests.cluster.training import (
    assert_no_step_repeated,
    endless_job,
    history,
    steps_ever_taken,
    text_job,
    wait_for_steps,
)
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

# The same contents as the training image, under another name.
OTHER_IMAGE = "localhost/dev/outlast-operator:0.1.0"


def test_a_suspended_job_has_saved_and_has_no_pods_and_then_expires_when_it_ends(namespace, bucket):
    resource = endless_job(bucket, "suspended", count=1)
    output = resource["spec"]["output"]
    submitted = namespace.submit(resource)
    wait_for_steps(submitted, nodes=1)
    assert {"Running", "dp1-tp1-pp1"} <= set(namespace.kubectl("get", "outlast").split())

    submitted.edit(suspend=True)
    submitted.kubectl("wait", "--for=condition=Suspended", "--timeout=120s")
    status = submitted.status()
    assert status["checkpointStep"] == status["step"] == history(output)[-1]["step"]
    submitted.wait_until_pods_are_gone()

    submitted.edit(activeDeadlineSeconds=1, ttlSecondsAfterFinished=1)
    wait_until(lambda: not namespace.list("outlast"), "the job to be deleted")
    assert max(RunLog(output).checkpoints).step == status["step"]


@pytest.mark.long
def test_suspending_a_new_image_a_deadline_and_a_retry_repeat_no_step(namespace, bucket, tmp_path):
    resource = endless_job(bucket, "steered", count=2, min=2)
    submitted = namespace.submit(resource)

    def wait_for_attempt(number):
        submitted.wait_for(f"attempt {number}", lambda status: status["attempt"] == number)
        return wait_for_steps(submitted, nodes=2)

    assert wait_for_attempt(1)["transport"] == "gloo"
    submitted.edit(suspend=True)
    submitted.kubectl("wait", "--for=condition=Suspended", "--timeout=120s")
    submitted.edit(suspend=False)
    assert wait_for_attempt(2)["timeLeft"]

    submitted.edit(pods={"image": OTHER_IMAGE})
    wait_for_attempt(3)
    assert {pod["spec"]["containers"][0]["image"] for pod in submitted.pods()} == {OTHER_IMAGE}

    submitted.edit(activeDeadlineSeconds=10)
    status = submitted.wait_to_fail()
    assert (status["reason"], status["checkpointStep"]) == ("DeadlineExceeded", status["step"])
    submitted.edit(activeDeadlineSeconds=None, retry=1)
    submitted.kubectl("wait", "--for=condition=Failed=false", "--timeout=120s")
    wait_for_attempt(4)
    assert {"Suspended", "Resumed", "Failed", "Retried"} <= submitted.reasons()
    assert_no_step_repeated(submitted, resource, tmp_path)


@pytest.mark.long
def test_a_job_that_allows_no_failure_finishes_through_three_evictions(namespace, bucket):
    resource = text_job(bucket, "evicted", 2000, backoffLimit=0, data={"validation": None})
    submitted = namespace.submit(resource)
    for attempt in 1, 2, 3:
        submitted.wait_for("training", lambda now, n=attempt: now["attempt"] == n)
        submitted.wait_for("a step", lambda now: now["reason"] == "Training")
        (name,) = submitted.pod_names("worker")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
        namespace.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
    submitted.wait_for("the end", lambda status: status["phase"] == "Succeeded", timeout=300)
    assert (submitted.status()["attempt"], steps_ever_taken(resource)) == (4, 2000)
