"""Spares, scaling and notices of termination."""

import pytest

from outlast_operator.nodes import TERMINATION_TAINTS
from tests.operator.world import World, environment


@pytest.fixture
def world():
    return World(nodes={"count": 3, "min": 1}).train()


def test_spares_are_further_pods_and_changing_them_restarts_nothing(world):
    first = list(world.pods)
    world.scale(3, spares=2)
    assert len(world.train().named("worker")) == world.status.worker_pods == 5
    assert (world.view().count, world.status.nodes) == (3, 3)
    world.scale(3, spares=0)
    assert list(world.run().pods) == first


def test_a_spare_that_took_a_lost_nodes_place_is_made_up_for():
    world = World(nodes={"count": 2, "min": 1, "spares": 1}).train()
    lost, *others = world.named("worker")
    world.lose_node_of(lost)
    world.say("Running", "Training", nodes=others)
    assert world.run().named("worker") == [*others, world.made[-1]]


def test_the_supervisor_picks_the_pods_that_stay(world):
    first, second, third = world.named("worker")
    world.scale(1)
    assert world.view().count == 1
    assert not world.settle().deleted()
    world.say("Running", "Shrinking", nodes=[])
    assert not world.settle().deleted()
    world.say("Running", "Training", nodes=[second])
    assert world.settle().deleted() == [first, third]


def test_a_supervisor_that_does_not_shrink_is_not_awaited_for_ever(world):
    world.scale(2)
    world.settle().wait(180)
    assert world.settle().deleted() == world.made[-1:]
    assert world.status.ledger.surplus_since is None


def test_a_warm_spare_outlasts_one_that_has_not_joined():
    world = World(nodes={"count": 1, "min": 1, "spares": 2}).run()
    training, cold, warm = world.named("worker")
    world.say("Running", "Training", nodes=[training], connected=[training, warm])
    world.scale(1, spares=1)
    assert world.settle().deleted() == [cold]


@pytest.mark.parametrize("key", sorted(TERMINATION_TAINTS))
def test_a_worker_hands_over_and_is_replaced_when_its_node_has_notice(world, key):
    leaving = world.named("worker")[0]
    world.taint_node_of(leaving, key)
    assert [(pod.name, pod.grace_seconds) for pod in world.decide().delete] == [(leaving, None)]
    assert len(world.settle().named("worker")) == 4
    assert world.view().lost == []
    assert world.reasons() == ["NodeTerminating"]
    assert key in world.events[0]["message"]


def test_a_head_with_notice_saves_before_the_next_starts(world):
    (old,) = world.named("head")
    world.taint_node_of(old)
    assert world.settle().named("head") == world.deleted() == [old]
    assert world.run().named("head") == world.made[-1:] != [old]


@pytest.mark.parametrize(
    ("key", "effect"),
    [
        ("node.kubernetes.io/unschedulable", "NoSchedule"),
        ("aws-node-termination-handler/rebalance-recommendation", "NoSchedule"),
        ("karpenter.sh/disrupted", "PreferNoSchedule"),
    ],
)
def test_other_taints_move_nothing(world, key, effect):
    world.taint_node_of(world.named("worker")[0], key, effect)
    assert world.step() == 0


@pytest.mark.parametrize(
    ("toleration", "stays"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "karpenter.sh/disrupted", "value": "1"}, True),
        ({"key": "karpenter.sh/disrupted", "value": "2"}, False),
        ({"key": "spot", "operator": "Exists"}, False),
        ({"operator": "Exists", "effect": "NoExecute"}, False),
    ],
)
def test_a_pod_that_tolerates_the_notice_stays(toleration, stays):
    world = World(pods={"worker": {"spec": {"tolerations": [toleration]}}}).train()
    world.taint_node_of(world.named("worker")[0], "karpenter.sh/disrupted")
    assert (world.settle().deleted() == []) == stays


def test_a_pod_that_dies_on_a_node_with_notice_is_not_the_jobs_failure(world):
    name = world.named("worker")[0]
    world.taint_node_of(name)
    world.end(name, 1)
    assert (world.run().status.ledger.failures, world.view().lost) == (0, [name])


def test_the_head_of_an_edit_is_told_the_step_at_which_it_was_accepted(world):
    def told():
        (head,) = world.named("head")
        return environment(world.pods[head]).get("OUTLAST_EDITED_AT_STEP")

    def add_phase(step):
        training = world.resource["spec"]["training"]
        world.edit(training=training | {"phases": [{"fromStep": step, "skipSteps": 1}]})

    assert told() is None
    add_phase(12)
    world.say("Running", "Stopping", step=15)
    world.settle().report = None
    world.edit(checkpoint={"keep": 5})
    assert (world.run().status.step, told()) == (15, "10")
    world.train(step=20)
    add_phase(30)
    world.report = None
    world.run()
    assert told() == "20"
