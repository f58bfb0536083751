"""A job that has too few nodes to train."""

import pytest

from tests.operator.world import World

WAITING = "2 of 4 nodes are ready, and at least 3 must be"


def place(world, count):
    """The scheduler finds nodes for `count` workers, and the supervisor hears them."""
    world.settle()
    for name in world.deleted():
        del world.pods[name]
    for name in world.named("worker")[:count]:
        if "nodeName" not in world.pods[name]["spec"]:
            world.start(name)
    return wait_for_nodes(world, world.report.nodes_unneeded)


def wait_for_nodes(world, unneeded):
    world.say("Recovering", "WaitingForNodes", message=WAITING, nodes_unneeded=unneeded)
    return world.settle()


def minutes_until(world, condition):
    for minutes in range(100):
        if condition(world.settle()):
            return minutes
        world.wait(60)
    return None


def is_freed(world):
    return world.status.reason == "NodesFreed"


@pytest.fixture
def world():
    """Down to two nodes for ten minutes."""
    world = World(nodes={"count": 4, "min": 3, "gpusPerNode": 8}).train()
    for name in world.named("worker")[:2]:
        world.lose_node_of(name)
    wait_for_nodes(world, unneeded=False).wait(600)
    assert world.settle().status.worker_pods == 4
    return world


@pytest.fixture
def freed(world):
    return wait_for_nodes(world, unneeded=True).run()


def test_it_frees_its_workers_keeps_its_head_and_says_what_it_waits_for(freed):
    assert list(freed.pods) == freed.made[:1]
    assert (freed.status.phase, freed.status.reason) == ("Recovering", "NodesFreed")
    assert "got 2 of 4 nodes and needs at least 3" in freed.status.message
    assert "asks again at 2030-01-01T00:15:00Z" in freed.status.message
    assert freed.reasons().count("NodesFreed") == 1


@pytest.mark.parametrize("still_unneeded", [True, False])
def test_it_tries_again_ever_more_rarely_and_holds_too_few_nodes_briefly(freed, still_unneeded):
    wait_for_nodes(freed, still_unneeded)
    for pause in 5, 10, 20, 30, 30:
        assert minutes_until(freed, lambda world: not is_freed(world)) == pause
        assert minutes_until(place(freed, 2), is_freed) == 3


def test_pods_that_hold_no_node_keep_their_place_in_the_queue(freed):
    freed.wait(300)
    assert minutes_until(freed, is_freed) is None
    assert minutes_until(place(freed, 1), is_freed) == 3


def test_enough_nodes_get_time_to_pull_the_image_but_not_for_ever(freed):
    freed.wait(300)
    for name in freed.settle().named("worker")[:3]:
        freed.set_container(name, {"waiting": {"reason": "ContainerCreating"}})
    assert minutes_until(freed, is_freed) == 15


def test_nodes_that_come_slowly_get_the_whole_time_once_they_are_enough(freed):
    freed.scale(9, min=8)
    for count in range(1, 8):
        assert not is_freed(place(freed, count))
        freed.wait(120)
    freed.set_container(freed.named("worker")[7], {"waiting": {"reason": "ContainerCreating"}})
    assert minutes_until(freed, is_freed) == 15


def test_only_a_node_that_could_take_a_worker_ends_the_pause(freed):
    freed.set_node("no-gpus")
    freed.set_node("cordoned", gpus=8, unschedulable=True)
    freed.set_node("booting", gpus=8, ready="False")
    assert is_freed(freed.settle())
    freed.set_node("booting", gpus=8)
    assert len(freed.settle().named("worker")) == 4


def test_a_change_of_the_spec_ends_the_pause(freed):
    freed.scale(4, min=2)
    assert len(freed.settle().named("worker")) == 4


def test_a_new_head_does_not_end_the_pause(freed):
    freed.end(freed.named("head")[0])
    freed.say("Pending", "PreparingData", session="two")
    assert list(freed.run().pods) == freed.named("head") == freed.made[-1:]


def test_once_it_trains_the_next_shortage_starts_afresh(freed):
    freed.wait(300)
    assert place(freed, 4).train().status.phase == "Running"
    assert minutes_until(wait_for_nodes(freed, unneeded=False), is_freed) is None
