from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from outlast_core.policy import actions as act
from outlast_core.policy.roster import GATHER_SECONDS, SILENCE_SECONDS
from tests.core.policy.world import World


def started(**settings):
    world = World(**settings)
    world.join(world.coordinator.roster.count)
    return world


def sizes(world):
    return [len(launch.nodes) for launch in world.of_kind(act.Launch) if launch.task == "train"]


def test_checkpoints_are_at_most_the_interval_apart():
    world = started(steps=200, interval=30)
    assert world.run_to_end() == "Succeeded"
    gaps = [later - earlier for earlier, later in pairwise(world.commits.values())]
    assert all(25 <= gap <= 30 for gap in gaps[:-1])
    assert world.taken == list(range(1, 201))


def test_the_first_attempt_waits_a_while_for_every_node():
    world = World(count=3, minimum=2)
    world.join(2)
    world.run(int(GATHER_SECONDS) - 1)
    assert world.coordinator.state == ("Pending", "WaitingForNodes", "2 of 3 nodes are ready")
    world.run(1)
    assert sizes(world) == [2]


def test_a_silent_node_is_dropped_and_the_job_goes_on_from_its_checkpoint():
    world = started()
    world.run(25)
    world.silent.add("n2")
    world.run(int(SILENCE_SECONDS) + 1)
    assert world.of_kind(act.Launch)[-1].nodes == ("n1", "n3")
    assert world.of_kind(act.Launch)[-1].checkpoint == max(world.commits)


def test_a_supervisor_that_stood_still_blames_no_node():
    world = started()
    world.coordinator.time_passed(600)
    assert len(world.coordinator.roster.nodes) == 3


def test_leaving_and_joining_repeat_no_step():
    world = started()
    world.run(13)
    world.store_up = False
    world.coordinator.node_leaving("n1")
    world.run(5)
    assert not world.of_kind(act.Release)
    world.store_up = True
    world.run(13)
    assert world.of_kind(act.Release) == [act.Release("n1")]
    world.join()
    assert world.run_to_end() == "Succeeded"
    assert sizes(world) == [3, 2, 3]
    assert world.taken == list(range(1, 101))


def test_a_stop_saves_the_last_step():
    world = started()
    world.run(13)
    world.coordinator.stop()
    assert world.run_to_end() == "Suspended"
    assert max(world.commits).step == world.taken[-1]


def test_below_min_the_job_waits_and_says_what_for():
    world = started(minimum=3)
    world.run(5)
    world.coordinator.node_lost("n1", "gone")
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
    assert "too few for this model" in world.coordinator.message


def test_training_goes_on_while_the_store_is_down_but_does_not_succeed():
    world = started(steps=60)
    world.store_up = False
    world.run(200)
    assert world.taken == list(range(1, 61))
    assert world.coordinator.phase == "Running"
    world.store_up = True
    assert world.run_to_end() == "Succeeded"


def test_a_node_that_joins_while_the_store_is_down_does_not_stop_training():
    world = World(count=3, steps=300)
    world.join(2)
    world.run(50)
    world.store_up = False
    world.run(15)
    world.join()
    before = len(world.taken)
    world.run(100)
    assert len(world.taken) == before + 100
    world.store_up = True
    assert world.run_to_end() == "Succeeded"
    assert sizes(world) == [2, 3]


def test_losses_more_frequent_than_the_interval_still_let_the_job_save_and_finish():
    world = started(count=1, steps=400, interval=100)
    for number in range(1, 30):
        world.run(40)
        world.coordinator.node_lost(f"n{number}", "gone")
        world.join()
    assert world.run_to_end() == "Succeeded"


def test_a_job_that_kills_every_node_fails_but_a_lost_rack_does_not():
    world = started(count=40, steps=1000)
    for number in range(1, 40):
        world.coordinator.node_lost(f"n{number}", "gone")
        world.settle()
    assert world.coordinator.phase == "Recovering"
    for number in range(40, 60):
        world.silent.add(f"n{number}")
        world.run(31)
        world.join()
    assert world.coordinator.state[:2] == ("Failed", "TrainingFailed")


def test_an_error_at_one_step_fails_the_job_though_earlier_steps_are_repeated():
    world = started(interval=1000)
    for _ in range(3):
        world.run(5)
        world.fail("error", "step 6 divides by zero")
    assert world.coordinator.state == ("Failed", "TrainingFailed", "step 6 divides by zero")


def test_errors_with_progress_between_them_are_forgiven():
    world = started(steps=300)
    for _ in range(10):
        world.run(20)
        world.fail("error")
    assert world.run_to_end() == "Succeeded"


def test_a_broken_collective_is_blamed_on_the_node_that_broke_it():
    world = started()
    world.run(5)
    world.fail("link")
    world.coordinator.node_lost("n3", "gone")
    world.run(5)
    assert [note.reason for note in world.of_kind(act.Announce) if note.warning] == ["NodeLost"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["join", "kill", "silence", "leave", "unready", "store", "crash"]),
            st.integers(0, 9),
            st.integers(0, 12),
        ),
        max_size=25,
    ).filter(lambda faults: sum(kind == "crash" for kind, *_ in faults) < 10)
)
def test_after_any_faults_of_the_infrastructure_the_job_succeeds(faults):
    world = started(count=4, minimum=2, steps=80)
    coordinator = world.coordinator
    for kind, pick, pause in faults:
        names = list(coordinator.roster.nodes)
        name = names[pick % len(names)] if names else None
        if kind == "join" or name is None:
            world.join()
        elif kind == "kill":
            coordinator.node_lost(name, "killed")
        elif kind == "silence":
            world.silent.add(name)
        elif kind == "leave":
            coordinator.node_leaving(name)
        elif kind == "unready":
            coordinator.node_unready(name, "its worker died")
        elif kind == "store":
            world.store_up = not world.store_up
        else:
            world.fail("crash")
        world.settle()
        world.run(pause)
    world.store_up = True
    world.join(4)
    assert world.run_to_end() == "Succeeded"
    assert max(world.commits).step == 80
    assert all(2 <= size <= 4 for size in sizes(world))
    assert all(later <= earlier + 1 for earlier, later in pairwise(world.taken))
