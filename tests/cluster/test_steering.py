"""Edits by `kubectl apply`, and a rewind by a job's name."""

import json

import pytest

from outlast_core.output.log import RunLog
from outlast_operator.merging import merge
from tests.cluster.kubectl import CommandError, run
from tests.cluster.training import endless_job, history, wait_for_steps
from tests.jobs import assert_same_result, write_job
from tests.operator.jobs import job
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster

PAST = {"fromStep": 50, "sources": [{"uri": "s3://a"}]}


def test_the_server_refuses_an_edit_of_the_past(namespace):
    def edit(suspend=None, **training):
        training = {"steps": 1000, "phases": [PAST]} | training
        return job(training=training, suspend=suspend, output="/tmp/so that it makes no pods")

    def reach(step, phase="Failed"):
        status = json.dumps({"status": {"step": step, "steps": 1000, "phase": phase}})
        submitted.kubectl("patch", "--subresource=status", "--type=merge", "-p", status)

    def refusal(**training):
        try:
            namespace.apply(edit(**training), "--dry-run=server")
        except CommandError as error:
            return str(error)
        return ""

    submitted = namespace.submit(edit())
    submitted.wait_to_fail()
    reach(100)
    assert not refusal(phases=[PAST, {"fromStep": 101, "learningRate": 0.1}], steps=2000)
    for phases in [PAST, {"fromStep": 100, "skipSteps": 1}], [PAST | {"skipSteps": 1}], None:
        assert "reached step 100. To go back first, run `outlast rewind demo" in refusal(
            phases=phases
        )
    reach(802)
    assert "another length would change the learning rate" in refusal(steps=2000)
    namespace.apply(edit(learningRate=0.1))
    assert "give the new value in a phase" in refusal()
    namespace.apply(edit(suspend=True, learningRate=0.1))
    assert not refusal(suspend=True, phases=None)
    reach(1000, "Succeeded")
    assert "cannot change once the job has succeeded" in refusal(suspend=True, phases=None)


@pytest.mark.long
def test_a_phase_that_the_job_overtakes_and_a_rewind(namespace, bucket, tmp_path):
    resource = merge(
        endless_job(bucket, "steered", count=1), {"spec": {"checkpoint": {"keepEvery": 20}}}
    )
    output = resource["spec"]["output"]
    submitted = namespace.submit(resource)
    wait_for_steps(submitted, nodes=1)

    def with_phases(*phases, **training):
        return merge(resource, {"spec": {"training": {"phases": list(phases), **training}}})

    def apply_at_the_next_step():
        """The status lags, so the job is already past that step."""
        phase = {"fromStep": submitted.status()["step"] + 1, "learningRate": 5e-5}
        try:
            namespace.apply(with_phases(phase))
        except CommandError:
            return None
        return phase

    first = wait_until(apply_at_the_next_step, "an edit to be accepted")
    submitted.wait_for("the new pods", lambda status: status["attempt"] == 2)
    wait_for_steps(submitted, nodes=1)
    assert any("which the job had passed" in event["message"] for event in submitted.events())

    step = (first["fromStep"] // 20 + 1) * 20
    wait_until(lambda: RunLog(output).saved_step > step, "a later checkpoint")
    run("outlast", "rewind", "steered", "-n", namespace.name, "--step", step, "--hold")
    mix = [{"uri": f"{bucket}/data/{name}", "weight": 1} for name in ("train", "valid")]
    final = with_phases(first, {"fromStep": step + 1, "sources": mix}, steps=step + 20)
    namespace.apply(final)
    submitted.edit(suspend=False)
    submitted.wait_for("the end", lambda status: status["phase"] == "Succeeded", timeout=300)

    run("outlast", "run", write_job(tmp_path, final), "--set", f"spec.output={tmp_path}/unbroken")
    assert_same_result(history(output), history(tmp_path / "unbroken"))
    assert RunLog(output).set_aside
