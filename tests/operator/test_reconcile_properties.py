"""Any order of faults, edits and operator crashes ends in the right set of pods."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_api.report import Notice
from outlast_api.status import FINAL_PHASES
from outlast_operator.observation import ACTIVE, ALIVE, State
from tests.operator.world import World, forbidden_nodes
from tests.operator.world import settings as operator_settings


def _notify(world, _):
    notices = world.report.notices if world.report else []
    notices = [*notices, Notice(number=len(notices) + 1, reason="Noted", message=str(len(notices)))]
    world.say("Running", "Training", nodes=world.named("worker"), notices=notices)


def _amend_report(world, **fields):
    if not world.report:
        world.say("Recovering", "WaitingForNodes")
    world.report = world.report.model_copy(update=fields)


def _quarantine(world, name):
    _amend_report(world, quarantined=[world.quarantine_of(name, seconds=10**6)])


def _freeze(world, name):
    others = [each for each in world.named("worker") if each != name]
    _amend_report(world, nodes=others, connected=others)


def _lack_nodes(world, _):
    _amend_report(
        world, phase="Recovering", reason="WaitingForNodes", nodes=[], nodes_unneeded=True
    )


def _upgrade(world, number):
    world.settings = operator_settings(image=f"registry/outlast-train:{number}")


def _wanted(world):
    nodes = world.resource["spec"]["nodes"]
    return nodes["count"] + nodes.get("spares", 0)


def _with_pod(action):
    def act(world, number):
        if world.pods:
            action(world, list(world.pods)[number % len(world.pods)])

    return act


HAPPENINGS = {
    "pass": lambda world, _: world.step(),
    "operator dies": lambda world, number: world.step(writes=number),
    "kubelets work": lambda world, _: world.run(),
    "time passes": lambda world, number: world.wait(number),
    "minutes pass": lambda world, number: world.wait(60 * number),
    "scale": lambda world, number: world.scale(number + 1, spares=number % 3),
    "too few nodes": _lack_nodes,
    "node is quarantined": _with_pod(_quarantine),
    "node has notice": _with_pod(World.taint_node_of),
    "pod freezes": _with_pod(_freeze),
    "edit": lambda world, number: world.resource["spec"].update(checkpoint={"keep": number + 1}),
    "suspend or resume": lambda world, number: world.edit(suspend=number < 2),
    "retry": lambda world, _: world.edit(retry=world.resource["spec"].get("retry", 0) + 1),
    "chart is upgraded": _upgrade,
    "notice": _notify,
    "nodes return": lambda world, _: world.nodes.clear(),
    "node is lost": _with_pod(World.lose_node_of),
    "pod crashes": _with_pod(World.end),
    "pod is evicted": _with_pod(World.evict),
    "pod vanishes": _with_pod(lambda world, name: world.pods.pop(name)),
}
stories = st.lists(st.tuples(st.sampled_from(list(HAPPENINGS)), st.integers(0, 6)), max_size=40)


def _live(world, role, states):
    lost = world.status.ledger.lost
    pods = [pod for pod in world.observed_pods() if pod.role == role and pod.name not in lost]
    return [pod for pod in pods if pod.state in states]


def _undeleted(world):
    return [pod for pod in world.pods.values() if "deletionTimestamp" not in pod["metadata"]]


def _any_world(gang):
    world = World(nodes={"count": 3, "min": 1}, pods={"gang": None if gang == "kueue" else gang})
    if gang == "kueue":
        world.resource["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    return world


GANGS = "none", "volcano", "kueue"


@settings(max_examples=100)
@given(st.sampled_from(GANGS), stories)
def test_it_settles_on_what_was_asked_and_never_has_more(gang, story):
    _live_through(_any_world(gang), story)


@pytest.mark.long
@pytest.mark.parametrize("gang", GANGS)
def test_it_settles_after_each_of_a_thousand_orders(gang):
    for seed in range(1000):
        dice = random.Random(f"{gang} {seed}")
        story = [(dice.choice(list(HAPPENINGS)), dice.randrange(7)) for _ in range(30)]
        try:
            _live_through(_any_world(gang), story)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {story}")
            raise


def _live_through(world, story):
    for happening, number in story:
        made = len(world.made)
        HAPPENINGS[happening](world, number)
        assert len(_live(world, "head", ALIVE)) <= 1
        if any("-worker-" in name for name in world.made[made:]):
            assert len(_live(world, "worker", ACTIVE)) <= _wanted(world)
        assert len({pod["spec"]["containers"][0]["image"] for pod in _undeleted(world)}) <= 1

    # The supervisor now trains on what it is given.
    world.edit(suspend=False)
    for _ in range(3):
        world.settle().wait(1800)
        workers = world.run().named("worker")
        nodes = workers[: world.resource["spec"]["nodes"]["count"]]
        if world.report:
            _amend_report(world, nodes=nodes, connected=workers, nodes_unneeded=False)
    ended = world.run().status.phase in FINAL_PHASES
    wanted = (0, 0) if ended else (1, _wanted(world))
    assert (len(world.named("head")), len(world.named("worker"))) == wanted
    assert all(pod.state is State.READY for pod in world.observed_pods())
    quarantined = {each.machine for each in world.status.quarantined}
    assert not quarantined & {pod.machine for pod in _live(world, "worker", ALIVE)}
    if not ended and world.report and not world.unreachable & {*world.named("head")}:
        noted = [event["message"] for event in world.events if event["reason"] == "Noted"]
        assert noted == [notice.message for notice in world.report.notices]
    world.wait(3600)
    assert world.step() == 0


@settings(max_examples=100)
@given(stories)
def test_each_new_worker_keeps_off_what_the_status_lists(story):
    world = World(nodes={"count": 3, "min": 1}).train()
    for happening, number in story:
        if happening != "kubelets work":
            HAPPENINGS[happening](world, number)
        decision = world.decide()
        machines = {each.machine for each in decision.status.quarantined}
        for body in decision.create:
            if "-worker-" in body["metadata"]["name"]:
                assert forbidden_nodes(body) == ([machines] if machines else [])


@settings(max_examples=100)
@given(st.integers(0, 6), stories)
def test_a_finished_job_is_stored_before_its_pods_go_and_never_runs_again(writes, story):
    world = World(nodes={"count": 3}).train()
    world.say("Succeeded", "Finished")
    world.step(writes)
    if any(pod.deleted for pod in world.observed_pods()):
        assert world.status.phase == "Succeeded"
    world.step()
    for happening, number in story:
        HAPPENINGS[happening](world, number)
    assert not world.run().pods
    assert (world.status.phase, len(world.made)) == ("Succeeded", 4)


@pytest.mark.parametrize("writes", range(9))
def test_an_operator_that_stops_after_any_write_leaves_one_set_of_children(writes):
    world = World(nodes={"count": 2, "min": 1})
    world.step(writes)
    world.scale(3)
    world.step(writes)
    world.run()
    assert (len(world.named("head")), len(world.named("worker"))) == (1, 3)
    assert world.others.keys() == {"Service", "Secret", "NetworkPolicy"}
    assert (world.step(), world.step()) == (0, 0)
