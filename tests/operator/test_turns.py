"""Jobs that share too few nodes, under a scheduler that places pods one by one in any order."""

import random

import pytest

from outlast_operator.observation import Refusal
from tests.operator.world import World

TICK = 5


def needing(name, nodes):
    return World(name, f"uid-{name}", nodes={"count": nodes, "min": nodes, "gpusPerNode": 8})


def placed(world):
    return [name for name in world.named("worker") if "nodeName" in world.pods[name]["spec"]]


def tick(worlds, capacity, dice, schedulable=lambda world: True):
    for world in worlds:
        world.rivals = [other.claim for other in worlds if other is not world and other.claim]
        world.prepare().wait(TICK)
        for name in world.deleted():
            del world.pods[name]
    pending = [(w, name) for w in worlds for name in w.named("worker") if name not in placed(w)]
    for world, name in dice.sample(pending, len(pending)):
        if schedulable(world) and sum(len(placed(each)) for each in worlds) < capacity:
            world.start(name)
        else:
            world.refuse_a_node(name)
    for world in worlds:
        if world.status.phase == "Running":
            world.say("Succeeded", "Finished")
        elif len(placed(world)) >= world.resource["spec"]["nodes"]["min"]:
            world.say("Running", "Training", nodes=placed(world))
        else:
            world.say("Pending", "WaitingForNodes")


def split(*sizes_and_shares):
    worlds = []
    for name, (size, share) in zip("abc", sizes_and_shares, strict=False):
        worlds.append(world := needing(name, size).prepare())
        for pod in world.named("worker")[:share]:
            world.start(pod)
    return worlds


@pytest.mark.parametrize("seed", range(12))
def test_jobs_that_each_fit_alone_all_finish(seed):
    dice = random.Random(seed)
    worlds = [needing(str(number), dice.randint(4, 6)) for number in range(dice.randint(2, 4))]
    for _ in range(60):
        tick(worlds, 6, dice)
        if all(world.status.phase == "Succeeded" for world in worlds):
            return
    pytest.fail(str([world.status.reason for world in worlds]))


def test_the_younger_job_gives_way_and_says_so():
    older, younger = worlds = split((4, 2), (4, 2))
    younger.resource["metadata"]["creationTimestamp"] = "2030-01-01T00:00:01Z"
    while not older.status.start_time:
        tick(worlds, 4, random.Random(0))
    assert ("GaveWay" in older.reasons(), younger.reasons().count("GaveWay")) == (False, 1)
    assert older.status.start_time.second <= 6 * TICK


def test_no_one_gives_way_where_it_would_not_help():
    worlds = split((4, 1), (4, 1))
    for _ in range(10):
        tick(worlds, 2, random.Random(0))
    assert [len(world.made) for world in worlds] == [5, 5]


def test_a_job_that_can_use_no_freed_node_starves_no_other():
    picky, *others = worlds = split((2, 1), (4, 2), (4, 2))
    for _ in range(60):
        tick(worlds, 5, random.Random(0), schedulable=lambda world: world is not picky)
    assert [world.status.phase for world in others] == ["Succeeded"] * 2


def test_jobs_that_split_a_quota_take_turns_too():
    first, second = worlds = split((4, 2), (4, 2))
    for world in worlds:
        for name in world.named("worker")[2:]:
            del world.pods[name]
        world.wait(10)
        world.refusal = Refusal("exceeded quota", False, world.now)
    second.rivals = [first.settle().claim]
    assert second.settle().deleted() == second.named("worker")


def test_a_job_that_has_trained_gives_way_only_through_a_head_that_hears_its_workers():
    world, (rival,) = needing("trained", 4).train(), split((4, 3))
    rival.refuse_a_node(rival.named("worker")[-1])
    rival.wait(10)
    world.rivals = [rival.settle().claim._replace(precedence=(-9, False, "", ""))]
    del world.pods[world.named("worker")[0]]
    world.refuse_a_node(world.settle().named("worker")[-1])
    world.report = None
    world.wait(60)
    assert world.settle().deleted() == []
    world.say("Recovering", "WaitingForNodes")
    assert len(world.settle().deleted()) == 3
