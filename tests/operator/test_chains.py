"""Jobs that start from given weights, or wait for another job's."""

import pytest

from outlast_api.model_spec import JobReference
from outlast_operator.pod_templates import main_container
from tests.operator.jobs import job
from tests.operator.world import World, environment

BASE = JobReference(kind="PretrainJob", name="base")


def from_job(kind, name):
    return {"preset": None, "fromJob": {"kind": kind, "name": name}}


def parent(phase, **spec):
    return job("base", output="s3://runs/base", **spec) | {
        "status": {"phase": phase, "message": "its own words"}
    }


@pytest.fixture
def child():
    model = from_job("PretrainJob", "base")
    return World("chat", kind="SFTJob", model=model, nodes={"count": 2, "gpusPerNode": 8})


def test_a_child_asks_for_nothing_until_its_parent_has_succeeded(child):
    assert "there is no PretrainJob base in namespace team" in child.run().status.message
    for phase in "Pending", "Running", "Recovering":
        child.ancestors = {BASE: parent(phase)}
        child.wait(3600)
        status = child.run().status
        assert (status.phase, status.reason) == ("Pending", "WaitingForParent")
        assert status.message.endswith(f"PretrainJob base to succeed; it is {phase}")
    assert (child.made, child.others) == ([], {})
    assert child.reasons() == ["ParentMissing", "WaitingForParent"]

    child.ancestors = {BASE: parent("Succeeded")}
    (head,) = child.run().named("head")
    assert environment(child.pods[head])["OUTLAST_PARENT_OUTPUT"] == "s3://runs/base"
    assert child.job_given_to_head().kind == "SFTJob"


@pytest.mark.parametrize("later", [{}, {BASE: parent("Failed")}], ids=["deleted", "replaced"])
def test_a_child_that_has_started_no_longer_needs_its_parent(child, later):
    child.ancestors = {BASE: parent("Succeeded")}
    (first,) = child.run().named("head")
    child.ancestors = later
    child.evict(first)
    (second,) = child.run().named("head")
    assert second != first
    assert environment(child.pods[second])["OUTLAST_PARENT_OUTPUT"] == "s3://runs/base"


def test_a_child_fails_with_its_parent(child):
    child.ancestors = {BASE: parent("Failed")}
    status = child.run().status
    assert (status.phase, status.reason, child.made) == ("Failed", "ParentFailed", [])
    assert status.message.endswith("PretrainJob base has failed: its own words")


@pytest.mark.parametrize("phase", ["Pending", "Failed"])
def test_each_job_of_a_cycle_says_so(child, phase):
    child.ancestors = {BASE: parent(phase, model=from_job("SFTJob", "chat"))}
    status = child.run().status
    assert (status.phase, status.reason, child.made) == ("Failed", "InvalidInput", [])
    assert status.message.endswith("cycle: SFTJob chat -> PretrainJob base -> SFTJob chat")


def test_workers_wait_for_the_size_of_given_weights_and_ask_for_memory_by_it():
    model = {"preset": None, "weights": "hf://org/name"}
    world = World(kind="DPOJob", model=model, nodes={"count": 2})
    world.run().say("Pending", "PreparingData")
    assert (len(world.run().named("head")), world.named("worker")) == (1, [])
    world.say("Pending", "WaitingForNodes", parameters=2**30)
    requests = [main_container(world.pods[n])["resources"] for n in world.run().named("worker")]
    assert requests == [{"requests": {"memory": f"{36 * 1024 // 2}Mi"}}] * 2


def test_the_status_keeps_the_counts_and_rewards_through_a_new_head():
    records = {"samples": 7, "dropped": {"promptTooLong": 2}, "cut": {"replyTooLong": 1}}
    world = World(kind="DPOJob")
    world.train(records=records, reward_margin=0.123456, reward_accuracy=0.0)
    world.say("Pending", "PreparingData", session="two")
    status = world.settle().resource["status"]
    assert (status["records"], status["rewardMargin"], status["rewardAccuracy"]) == (
        records,
        0.1235,
        0,
    )


def test_a_hub_name_without_its_scheme_is_refused_with_the_fix():
    world = World(kind="SFTJob", model={"preset": None, "weights": "org/name"})
    assert "give a URI such as hf://org/name" in world.run().status.message
