"""Quarantined Nodes, and pods that run but are not heard."""

import pytest

from tests.operator.world import World, forbidden_nodes

UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}


@pytest.fixture
def world():
    return World(nodes={"count": 3, "min": 1}).train()


def quarantine_first(world):
    bad, *others = world.named("worker")
    quarantine = world.quarantine_of(bad)
    world.say("Running", "Training", nodes=others, quarantined=[quarantine])
    return bad, quarantine


def test_a_quarantined_nodes_pod_hands_over_and_the_next_keeps_off(world):
    bad, quarantine = quarantine_first(world)
    assert [(pod.name, pod.grace_seconds) for pod in world.decide().delete] == [(bad, None)]
    world.settle()
    assert world.status.quarantined == world.view().quarantined == [quarantine]
    assert forbidden_nodes(world.pods[world.made[-1]]) == [{quarantine.machine}]
    assert (world.reasons(), world.view().lost) == (["PodQuarantined"], [])


def test_a_quarantine_narrows_each_of_the_jobs_own_terms():
    zone = {"key": "zone", "operator": "In", "values": ["a"]}
    field = {"key": "metadata.name", "operator": "NotIn", "values": ["mine"]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [zone]}, {"matchFields": [field]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    world = World(pods={"worker": {"spec": {"affinity": affinity}}}).train()
    _, quarantine = quarantine_first(world)
    pod = world.settle().pods[world.made[-1]]
    assert forbidden_nodes(pod) == [{quarantine.machine}, {quarantine.machine, "mine"}]
    assert str(zone) in str(pod["spec"]["affinity"])
    assert "podAntiAffinity" in pod["spec"]["affinity"]


def test_a_new_head_inherits_a_quarantine_and_may_lift_it(world):
    _, quarantine = quarantine_first(world)
    world.run().end(world.named("head")[0])
    world.say("Pending", "PreparingData", session="two")
    assert world.run().view().quarantined == [quarantine]
    assert forbidden_nodes(world.pods[world.named("head")[0]]) == []
    world.say("Recovering", "WaitingForNodes", session="two", quarantined=[quarantine])
    assert world.run().view().quarantined == [quarantine]
    world.say("Recovering", "WaitingForNodes", session="two")
    assert world.run().view().quarantined == []


def test_a_pod_with_no_node_is_made_again_when_a_quarantine_ends(world):
    quarantine_first(world)
    waiting = world.settle().made[-1]
    world.pods[waiting]["status"] = UNSCHEDULABLE
    assert waiting in world.run().pods
    world.report = None
    world.wait(3600)
    assert waiting not in world.settle().pods
    assert world.status.quarantined == forbidden_nodes(world.pods[world.made[-1]]) == []


def hear_only(world, names, **fields):
    world.say("Running", "Training", nodes=names, connected=names, **fields)
    return world.settle()


def deleted_after(world, seconds):
    world.settle().wait(seconds)
    return world.settle().deleted()


def test_a_pod_that_falls_silent_is_killed_and_replaced(world):
    frozen, *others = world.named("worker")
    assert not deleted_after(hear_only(world, others), 59)
    world.wait(1)
    world.step(writes=2)  # the operator dies once it has stored the status
    world.report = world.report.model_copy(update={"connected": [frozen, *others]})
    assert [(pod.name, pod.grace_seconds) for pod in world.decide().delete] == [(frozen, 2)]
    assert len(world.run().named("worker")) == 3
    assert (world.reasons(), world.view().lost) == (["PodSilent"], [frozen])
    assert world.status.ledger.failures == 0


def test_a_pod_that_is_heard_again_starts_afresh(world):
    workers = world.named("worker")
    for _ in range(3):
        assert not deleted_after(hear_only(world, workers[1:]), 50)
        hear_only(world, workers)


def test_a_new_pod_has_five_minutes_from_its_containers_start(world):
    workers = world.named("worker")
    world.scale(4)
    new = world.settle().made[-1]
    world.set_container(new, {"waiting": {"reason": "ContainerCreating"}})
    assert not deleted_after(hear_only(world, workers), 3600)
    world.start(new)
    assert not deleted_after(world, 299)
    assert deleted_after(world, 1) == [new]


def test_no_time_runs_against_a_pod_without_a_head_that_would_hear_it(world):
    others = world.named("worker")[1:]
    hear_only(world, others).wait(50)
    world.report, world.silence = None, "no answer"
    assert not deleted_after(world, 3600)
    world.say("Pending", "PreparingData", session="two", connected=[])
    assert not deleted_after(world, 3600)
    assert not deleted_after(hear_only(world, others, session="two"), 299)


def test_a_head_that_hears_no_one_is_doubted_for_longer(world):
    assert not deleted_after(hear_only(world, []), 299)
    assert len(deleted_after(world, 1)) == 3


def test_pods_that_are_heard_outlast_their_kubelets_silence(world):
    for name in world.pods:
        world.set_node(f"node-of-{name}", ready="Unknown")
    assert not deleted_after(world, 240)
    assert (world.status.phase, len(world.made), world.view().lost) == ("Running", 4, [])


def test_a_node_on_which_workers_cannot_start_is_avoided_and_fails_no_job(world):
    broken, *others = world.named("worker")
    machine = world.pods[broken]["spec"]["nodeName"]
    world.say("Recovering", "Starting", nodes=others, connected=others)
    world.end(broken)
    for _ in range(8):
        world.settle().wait(600)
        world.pods = {name: pod for name, pod in world.pods.items() if name not in world.deleted()}
        newest = world.settle().made[-1]
        assert forbidden_nodes(world.pods[newest]) == []
        world.pods[newest]["spec"]["nodeName"] = machine
        world.end(newest, 128, reason="StartError")
        assert [each.machine for each in world.settle().status.quarantined] == [machine]
        assert world.status.phase == "Recovering"
    world.wait(300)
    assert forbidden_nodes(world.settle().pods[world.made[-1]]) == [{machine}]


def test_a_lost_nodes_pod_is_replaced_only_once_the_scheduler_avoids_the_node():
    world = World().train()
    workers = world.named("worker")
    world.set_node(f"node-of-{workers[0]}", ready="Unknown", taints=[])
    assert (world.settle().named("worker"), world.status.ledger.lost) == (workers, [])
    world.lose_node_of(workers[0])
    assert world.settle().status.ledger.lost == workers[:1]
