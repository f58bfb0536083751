from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_core.policy import actions as act
from outlast_core.policy.coordinator import FREE_NODES_SECONDS
from outlast_core.policy.roster import GATHER_SECONDS
from tests.core.policy.world import World, sizes, started


def test_the_first_attempt_waits_a_while_for_every_node():
    world = World(count=3, minimum=2)
    world.join(2)
    world.run(int(GATHER_SECONDS) - 1)
    assert world.coordinator.state == ("Pending", "WaitingForNodes", "2 of 3 nodes are ready")
    world.run(1)
    assert sizes(world) == [2]


def test_a_stop_saves_the_last_step():
    world = started()
    world.run(13)
    world.coordinator.stop()
    assert world.run_to_end() == "Suspended"
    assert max(world.commits).step == world.taken[-1]


def test_below_min_the_job_waits_and_says_what_for():
    world = started(minimum=3)
    world.run(5)
    world.kill("n1")
    world.run(100)
    expected = "2 of 3 nodes are ready, and at least 3 must be"
    assert world.coordinator.state == ("Recovering", "WaitingForNodes", expected)
    world.join()
    assert world.run_to_end() == "Succeeded"


def test_a_model_that_fits_on_no_count_fails_and_one_that_needs_more_nodes_waits():
    phase, reason, message = started(fits_on=4).coordinator.state
    assert (phase, reason, message.partition(".")[0]) == ("Failed", "NothingFits", "needs 4 nodes")
    world = World(fits_on=3)
    world.join(2)
    assert "too few for this model" in world.coordinator.state[2]


def test_a_job_long_below_min_frees_its_nodes_but_only_once_its_state_is_stored():
    world = started(minimum=3, interval=1000)
    world.run(5)
    world.store_up = False
    world.kill("n1")
    world.run(FREE_NODES_SECONDS + 5)
    assert not world.coordinator.nodes_unneeded
    world.store_up = True
    world.run(1)
    assert world.coordinator.nodes_unneeded
    world.kill("n2", "n3")
    world.join(3)
    assert world.run_to_end() == "Succeeded"
    assert not world.coordinator.nodes_unneeded
    assert world.repeated <= 1


def test_leaving_joining_and_scaling_repeat_no_step_and_need_no_store():
    world = started()
    world.store_up = False
    world.run(13)
    world.coordinator.node_leaving("n1")
    world.run(5)
    assert world.of_kind(act.Release) == [act.Release("n1")]
    world.join()
    world.run(5)
    world.job.roster.count = 1
    world.run(5)
    world.store_up = True
    assert world.run_to_end() == "Succeeded"
    assert sizes(world) == [3, 2, 3, 1]
    assert world.taken == list(range(1, 101))


def test_the_last_nodes_leave_only_once_the_store_has_their_step():
    world = started(count=2, interval=1000)
    world.run(5)
    world.store_up = False
    for name in world.nodes:
        world.coordinator.node_leaving(name)
    world.run(10)
    assert not world.of_kind(act.Release)
    world.store_up = True
    world.run(1)
    assert not world.nodes
    assert max(world.commits).step == world.taken[-1]


def test_a_spare_takes_the_very_place_of_a_lost_node():
    world = started(spares=1)
    world.run(5)
    world.kill("n2")
    assert world.training == ("n1", "n4", "n3")


def test_the_job_waits_ever_longer_for_a_node_that_flaps_and_then_keeps_off_it():
    world = started(steps=1000)
    waits = []
    for _ in range(3):
        world.run(6)
        world.kill("n3")
        world.connect("n3")
        left = world.now
        while len(world.training) < 3 and world.now < left + 300:
            world.run(1)
        waits.append(world.now - left)
    assert 10 <= waits[0] < 13
    assert 40 <= waits[1] < 43
    assert waits[2] == 300
    assert "3 failures within an hour" in world.job.roster.records.quarantined["n3"].why


def test_a_quarantine_that_stops_the_job_is_lifted_and_any_other_expires():
    for minimum, seconds in (3, 120), (2, 3600):
        world = started(minimum=minimum, steps=5000, cost=1)
        world.job.roster.records.quarantine("n3", "it is slow", world.now)
        world.run(seconds - 5)
        assert len(world.training) < 3
        world.run(10)
        assert len(world.training) == 3


def test_a_node_that_fails_its_self_test_never_trains_and_is_not_tested_without_pause():
    world = World(minimum=3)
    world.unfit.add("n2")
    world.join(3)
    world.run(300)
    assert not sizes(world)
    assert world.warnings() == ["SelfTestFailed", "NodeQuarantined"] * 3


def test_a_job_fails_if_no_node_passes_its_self_test():
    world = World()
    world.unfit |= {"n1", "n2", "n3"}
    world.join(3)
    world.run(290)
    assert world.coordinator.state[0] == "Pending"
    world.run(130)
    assert world.coordinator.state[:2] == ("Failed", "SelfTestFailed")


FAULTS = ["join", "kill", "silence", "return", "leave", "unready", "store", "crash", "head", "full"]


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.sampled_from(FAULTS), st.integers(0, 9), st.integers(0, 24)), max_size=25
    ).filter(lambda faults: sum(kind == "crash" for kind, *_ in faults) < 10)
)
def test_after_any_faults_of_the_infrastructure_the_job_succeeds(faults):
    world = started(count=4, minimum=2, steps=80)
    for kind, pick, pause in faults:
        if world.coordinator.ended:
            break
        name = world.nodes[pick % len(world.nodes)] if world.nodes else None
        if kind == "join" or name is None:
            world.join()
        elif kind == "kill":
            world.kill(name)
        elif kind == "silence":
            world.silent.add(name)
        elif kind == "return":
            for gone in sorted(world.silent - set(world.nodes)):
                world.connect(gone)
        elif kind == "leave":
            world.coordinator.node_leaving(name)
        elif kind == "unready":
            world.coordinator.node_unready(name, "its worker died")
        elif kind == "store":
            world.store_up = not world.store_up
        elif kind == "head":
            world.replace_head()
        elif kind == "full":
            world.full.add(name)
        else:
            world.fail("crash")
        world.settle()
        world.run(pause / 4)
    world.store_up = True
    world.join(4)
    assert world.run_to_end() == "Succeeded"
    assert max(world.commits).step == 80
    assert all(2 <= size <= 4 for size in sizes(world))
    assert all(later <= earlier + 1 for earlier, later in pairwise(world.taken))
