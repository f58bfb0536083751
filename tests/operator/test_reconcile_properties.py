"""Any order of faults, edits and operator crashes ends in the right set of pods."""

from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_api.report import Notice
from outlast_api.status import FINAL_PHASES
from outlast_operator.observation import ACTIVE, State
from tests.operator.world import World


def _notify(world, _):
    notices = world.report.notices if world.report else []
    notices = [*notices, Notice(number=len(notices) + 1, reason="Noted", message=str(len(notices)))]
    world.say("Running", "Training", nodes=world.named("worker"), notices=notices)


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
    "scale": lambda world, number: world.scale(number + 1),
    "edit": lambda world, number: world.resource["spec"].update(checkpoint={"keep": number + 1}),
    "notice": _notify,
    "nodes return": lambda world, _: world.lost_nodes.clear(),
    "node is lost": _with_pod(World.lose_node_of),
    "pod crashes": _with_pod(World.end),
    "pod is evicted": _with_pod(World.evict),
    "pod vanishes": _with_pod(lambda world, name: world.pods.pop(name)),
}
stories = st.lists(st.tuples(st.sampled_from(list(HAPPENINGS)), st.integers(0, 6)), max_size=40)


def _live(world, role, states):
    lost = world.status.ledger.lost
    pods = world.observed_pods()
    return [
        pod for pod in pods if pod.role == role and pod.state in states and pod.name not in lost
    ]


@settings(max_examples=200)
@given(stories)
def test_it_settles_on_what_was_asked_and_never_has_more(story):
    world = World(nodes={"count": 3})
    for happening, number in story:
        made = len(world.made)
        HAPPENINGS[happening](world, number)
        assert len(_live(world, "head", ACTIVE | {State.LEAVING})) <= 1
        if len(world.made) > made:
            assert len(_live(world, "worker", ACTIVE)) <= world.resource["spec"]["nodes"]["count"]

    world.settle().wait(300)
    world.run()
    ended = world.status.phase in FINAL_PHASES
    wanted = (0, 0) if ended else (1, world.resource["spec"]["nodes"]["count"])
    assert (len(world.named("head")), len(world.named("worker"))) == wanted
    assert all(pod.state is State.READY for pod in world.observed_pods())
    if not ended and world.report:
        noted = [event["message"] for event in world.events if event["reason"] == "Noted"]
        assert noted == [notice.message for notice in world.report.notices]
    world.wait(3600)
    assert world.step() == 0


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
