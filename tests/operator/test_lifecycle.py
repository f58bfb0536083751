"""Suspending, deadlines, retries, time to live, and when workers are first made."""

from datetime import timedelta

import pytest

from outlast_api.report import Trouble
from outlast_operator.lifecycle import SAVE_PATIENCE
from outlast_operator.parents import is_awaited
from tests.operator.jobs import job
from tests.operator.world import World, environment


@pytest.fixture
def world():
    return World(nodes={"count": 2, "min": 1}).train()


def save_and_stop(world, step=10):
    world.say("Suspended", "Stopped", step=step, checkpoint_step=step)
    world.run().report = None
    return world


def test_suspending_saves_before_any_pod_goes_and_resuming_knows_the_checkpoint(world):
    world.edit(suspend=True).settle()
    assert (world.view().suspend, world.deleted()) == (True, [])
    assert (world.status.phase, world.status.reason) == ("Running", "Stopping")

    world.say("Suspended", "Stopped", step=11, checkpoint_step=11)
    assert len(world.settle().deleted()) == 3
    assert world.condition("Suspended").status == "False"
    status = world.run().status
    assert (status.phase, status.checkpoint_step, status.worker_pods) == ("Suspended", 11, 0)
    assert (world.condition("Suspended").status, world.pods) == ("True", {})

    world.report = None
    world.edit(suspend=False).settle()
    assert (world.status.phase, world.view().suspend) == ("Recovering", False)
    assert environment(world.pods[world.named("head")[0]])["OUTLAST_CHECKPOINT_SEEN"] == "11"
    assert "OUTLAST_NODES_SINCE" not in environment(world.pods[world.named("head")[0]])
    assert world.reasons() == ["Suspended", "Resumed"]


def test_a_job_that_is_applied_suspended_makes_nothing_even_without_its_parent():
    parent = {"preset": None, "fromJob": {"kind": "PretrainJob", "name": "base"}}
    for world in World(suspend=True), World(suspend=True, model=parent):
        assert (world.settle().status.phase, world.made, world.others) == ("Suspended", [], {})


def test_a_head_that_cannot_save_does_not_keep_the_nodes_for_ever(world):
    world.edit(suspend=True).settle().wait(SAVE_PATIENCE.total_seconds())
    assert len(world.settle().deleted()) == 3


def test_resuming_a_job_whose_head_has_just_stopped_replaces_only_the_head(world):
    head, workers = world.named("head"), world.named("worker")
    world.edit(suspend=True).settle().edit(suspend=False)
    world.say("Suspended", "Stopped")
    assert world.settle().deleted() == head
    world.report = None
    assert world.run().named("worker") == workers
    assert len(world.named("head")) == 1


def test_a_job_that_finishes_while_it_is_suspended_has_succeeded(world):
    world.edit(suspend=True).settle().say("Succeeded", "Finished")
    assert world.run().status.phase == "Succeeded"


def test_lifecycle_fields_restart_nothing_and_reach_no_pod(world):
    world.edit(activeDeadlineSeconds=9999, ttlSecondsAfterFinished=5, retry=3).settle()
    assert world.deleted() == []
    world.edit(checkpoint={"keep": 9}).run()
    assert world.job_given_to_head().spec.model_fields_set.isdisjoint({"retry", "suspend"})
    assert world.job_given_to_head().spec.active_deadline_seconds is None


def test_the_deadline_counts_only_time_with_workers_and_saves_before_it_fails(world):
    world.edit(activeDeadlineSeconds=100).wait(60)
    save_and_stop(world.edit(suspend=True).settle()).wait(10_000)
    world.edit(suspend=False).train().wait(39)
    assert not world.settle().view().suspend
    world.wait(1)
    assert (world.settle().view().suspend, world.deleted()) == (True, [])
    status = save_and_stop(world, step=42).status
    assert (status.phase, status.reason) == ("Failed", "DeadlineExceeded")
    assert (status.checkpoint_step, world.pods) == (42, {})

    assert world.edit(retry=1).train().status.phase == "Running"


def test_only_raising_retry_runs_a_failed_job_again_and_only_once(world):
    world.edit(retry=1).settle().say("Failed", "TrainingError", message="boom")
    world.step(writes=2)  # the event and the status, but no deletion
    generation = world.status.observed_generation
    world.edit(retry=2).settle()
    assert (world.status.phase, world.status.observed_generation) == ("Failed", generation)

    world.report = None
    status = world.train().status
    assert (status.phase, status.completion_time, len(world.made)) == ("Running", None, 6)
    assert world.condition("Failed").status == "False"

    world.say("Failed", "TrainingError", message="boom again")
    world.run().edit(checkpoint={"keep": 9}).run()
    assert (world.status.phase, world.pods) == ("Failed", {})
    assert world.status.observed_generation == world.resource["metadata"]["generation"]
    assert world.reasons() == ["Failed", "Retried", "Failed"]


def test_with_no_failures_allowed_evictions_are_free_and_one_crash_is_not():
    world = World(nodes={"count": 1, "min": 1}, backoffLimit=0).train()
    shutdown = [{"type": "DisruptionTarget", "status": "True", "message": "node shutdown"}]
    for _ in range(3):
        world.evict(*world.named("worker"))
        world.train().end(*world.named("worker"), conditions=shutdown)
        assert world.train().status.phase == "Running"
    world.end(*world.named("worker"))
    assert world.settle().status.phase == "Failed"


def test_a_finished_job_expires_once_its_pods_are_gone_unless_it_is_to_be_retried(world):
    assert world.edit(ttlSecondsAfterFinished=30).decide().expiry is None
    world.say("Failed", "TrainingError")
    assert world.settle().decide().expiry is None
    assert world.run().decide().expiry == world.now + timedelta(seconds=30)
    world.report = None
    assert world.edit(retry=1).decide().expiry is None


def test_a_job_is_awaited_until_its_children_have_learnt_its_output():
    child = job("chat", "SFTJob", model={"fromJob": {"kind": "PretrainJob", "name": "base"}})
    assert is_awaited(job("base"), [job("base"), child])
    assert not is_awaited(job("base", "DPOJob"), [child])
    for status in {"parentOutput": "s3://runs/base"}, {"phase": "Failed"}:
        assert not is_awaited(job("base"), [child | {"status": status}])


def test_gpus_are_asked_for_only_once_the_data_is_ready():
    world = World(nodes={"count": 2, "gpusPerNode": 8}).run()
    world.say("Pending", "PreparingData", message="tokenising")
    assert world.settle().named("worker") == []
    assert world.condition("DataReady").status == world.condition("PodsReady").status == "False"
    world.say("Pending", "WaitingForNodes")
    assert len(world.settle().named("worker")) == 2
    assert world.condition("DataReady").status == "True"


def test_a_new_image_that_cannot_be_pulled_does_not_hold_the_gpus_and_can_be_mended():
    world = World(nodes={"count": 2, "gpusPerNode": 8}).train()
    world.edit(pods={"image": "misspelt"}).settle().pods.clear()
    world.report = None
    for name in world.settle().pods:
        world.set_container(name, {"waiting": {"reason": "ImagePullBackOff"}})
    world.settle().wait(600)
    assert world.settle().deleted() == world.named("worker")
    assert (world.status.phase, world.status.reason) == ("Recovering", "ImageUnavailable")
    assert world.reasons() == ["ImageUnavailable"]
    assert world.edit(pods={"image": "right"}).train().status.nodes == 2


def test_a_job_without_a_head_gets_one_to_save_with_before_it_is_suspended(world):
    workers, world.report = world.named("worker"), None
    del world.pods[world.named("head")[0]]
    world.edit(suspend=True).run().say("Pending", "PreparingData", session="two", connected=[])
    assert (world.settle().view().suspend, world.named("worker")) == (False, workers)
    world.say("Recovering", "WaitingForNodes", session="two")
    assert (world.settle().view().suspend, world.deleted()) == (True, [])
    assert save_and_stop(world).status.phase == "Suspended"


@pytest.mark.parametrize("trained", [False, True])
def test_workers_that_cannot_start_fail_a_new_job_and_are_freed_by_an_old_one(trained):
    world = World(nodes={"count": 2, "gpusPerNode": 8})
    world.train() if trained else world.prepare()
    for name in world.named("worker"):
        world.set_container(name, {"waiting": {"reason": "ImagePullBackOff"}})
    world.say("Recovering", "WaitingForNodes")
    for _ in range(20):
        world.settle().wait(60)
    assert set(world.named("worker")) <= set(world.deleted())
    assert world.status.reason == ("NodesFreed" if trained else "ImageUnavailable")


@pytest.mark.parametrize("behind", [None, Trouble(reason="StoreUnavailable", message="down")])
def test_a_head_with_no_node_keeps_its_workers_only_while_saves_are_behind(behind):
    world = World(nodes={"count": 2, "gpusPerNode": 8}).train(saves_behind=behind)
    del world.pods[world.named("head")[0]]
    world.refuse_a_node(*world.settle().named("head"))
    world.settle().wait(599)
    assert world.settle().deleted() == []
    world.wait(1)
    assert world.settle().deleted() == ([] if behind else world.named("worker"))
    assert world.status.reason == "Unschedulable"
