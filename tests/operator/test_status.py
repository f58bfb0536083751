"""What the status and the events say, and how often."""

import json

import pytest

from outlast_operator.observation import Refusal
from tests.operator.world import World


@pytest.fixture
def world():
    return World(nodes={"count": 2, "min": 1}).train()


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0.2, "1s"), (61, "1m1s"), (3600, "1h0m"), (35 * 86400 + 7300, "35d2h")]
)
def test_it_shows_the_layout_the_transport_and_the_time_left(world, seconds, shown):
    status = world.train(dp=4, tp=8, pp=2, transport="NCCL/IB", seconds_left=seconds).status
    assert (status.layout, status.transport, status.time_left) == ("dp4-tp8-pp2", "NCCL/IB", shown)
    world.say("Recovering", "WaitingForNodes")
    assert world.settle().status.time_left is None


def test_progress_waits_for_the_next_write_but_news_does_not(world):
    world.written = world.now
    assert world.train(step=11, loss=2.0, message="so far", seconds_left=9).status.step == 10
    assert world.train(step=12, checkpoint_step=12).status.step == 12
    world.train(step=13, checkpoint_step=12).wait(5)
    assert world.settle().status.step == 13


def test_a_hindrance_gives_one_event_however_many_pods_meet_it():
    world = World(nodes={"count": 3}).settle()
    for name in world.pods:
        world.refuse_a_node(name)
    world.settle().pods.popitem()
    for _ in range(3):
        world.refusal = Refusal("exceeded quota: gpus", False, world.now)
        world.settle().wait(60)
    said = [(event["reason"], event["type"]) for event in world.events]
    assert said == [("Unschedulable", "Warning"), ("PodsRefused", "Warning")]
    assert "exceeded quota: gpus" in world.events[-1]["message"]


def test_the_head_is_told_where_its_nodes_are(world):
    first, second = (f"node-of-{name}" for name in world.named("worker"))
    world.set_node(first, labels={"zone": "a", "rack": "r1", "other": "x"})
    world.set_node(second, labels={"zone": "b"})
    world.set_node("unused", labels={"zone": "c"})
    assert world.view().places == {first: ["a", "r1"], second: ["b", ""]}


def test_a_password_in_a_pods_last_words_is_in_no_status_or_event(world):
    world.end(world.named("head")[0], message="cannot read https://me:hunter2hunter2@store/data")
    said = json.dumps([world.settle().resource["status"], world.events])
    assert "cannot read https://" in said
    assert "hunter2" not in said
