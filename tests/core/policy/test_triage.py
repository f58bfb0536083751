import pytest

from outlast_core.policy import actions as act
from outlast_core.policy.health import SHORTEST_HANG_SECONDS, Pulse, Watch
from outlast_core.policy.silence import LONGEST_SILENCE_SECONDS, SHORTEST_SILENCE_SECONDS
from tests.core.policy.world import sizes, started


def test_a_silent_node_is_dropped_after_seconds():
    world = started()
    world.run(25)
    world.silent.add("n2")
    world.run(SHORTEST_SILENCE_SECONDS + 0.25)
    assert world.training == ("n1", "n3")


def test_a_supervisor_that_stood_still_blames_no_node_and_is_more_patient_for_a_while():
    world = started()
    world.run(5)
    world.now += 600
    world.silent.add("n2")
    world.run(LONGEST_SILENCE_SECONDS - 1)
    assert not world.warnings()
    world.run(2)
    assert world.warnings() == ["NodeLost"]


def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for():
    world = started()
    world.run(5)
    world.hung.add("n2")
    world.run(SHORTEST_HANG_SECONDS - 1)
    assert not world.warnings()
    world.run(2)
    assert world.warnings() == ["RankHung"]
    assert world.of_kind(act.Abort)[-1].stack_of == 1
    assert world.training == ("n1", "n3")


@pytest.mark.parametrize(
    ("excused", "moves", "longest_step", "hangs"),
    [
        (False, False, 1, True),
        (True, False, 1, False),
        (False, True, 1, False),
        (False, False, 70, False),
    ],
)
def test_a_slow_store_slow_work_and_long_steps_are_no_hang(excused, moves, longest_step, hangs):
    watch = Watch(ranks=1, nodes=1, on_cpu=False)
    watch.step_done()
    for second in range(200):
        watch.pass_time(1)
        done = {"ticks": second * moves, "busy_seconds": 0, "work": 0}
        watch.pulse(0, Pulse(excused=excused, waiting=False, **done))
    assert watch.hangs(longest_step, earlier_hangs=0) == hangs


@pytest.mark.parametrize(("minimum", "expected"), [(2, [3, 2]), (3, [3])])
def test_a_straggler_is_dropped_between_two_steps_if_the_job_can_do_without(minimum, expected):
    world = started(minimum=minimum, steps=200)
    world.slow.add("n1")
    assert world.run_to_end() == "Succeeded"
    assert world.warnings().count("Straggler") == 1
    assert sizes(world) == expected
    assert not world.repeated


def test_out_of_memory_leads_to_a_leaner_layout_and_at_last_to_failure():
    world = started(minimum=3)
    world.fail("memory", "no memory")
    assert [each.layout.recompute for each in world.of_kind(act.Launch)] == ["none", "full"]
    for _ in range(3):
        world.fail("memory", "no memory")
    assert world.coordinator.state[0] == "Failed"
    assert "no layout on these nodes needs less" in world.coordinator.state[2]


def test_an_error_at_one_step_fails_the_job_though_earlier_steps_are_repeated():
    world = started(minimum=3, cost=1)
    world.run(1)
    for _ in range(3):
        world.run(1)
        while world.taken[-1] < 5:
            world.run(1)
        world.fail("error", "step 6 divides by zero")
    world.run_to_end()
    assert world.coordinator.state == ("Failed", "TrainingFailed", "step 6 divides by zero")


@pytest.mark.parametrize(("errors", "phase"), [(3, "Succeeded"), (4, "Failed")])
def test_errors_from_one_machine_earn_one_try_without_it(errors, phase):
    world = started()
    for _ in range(errors):
        world.fail("error")
    assert world.run_to_end() == phase
    assert world.of_kind(act.Launch)[3].nodes == ("n2", "n3")


@pytest.mark.parametrize("cause", ["link", "crash"])
def test_a_node_that_breaks_every_attempt_gives_way_to_a_spare(cause):
    world = started(spares=1, minimum=3)
    while "n2" in world.training or not world.training:
        world.fail(cause, on=1)
        while not world.training or world.job.running.echo:
            assert not world.coordinator.ended
            world.run(0.25)
    assert world.training == ("n1", "n4", "n3")


def test_an_excuse_does_not_last_for_ever():
    watch = Watch(ranks=2, nodes=2, on_cpu=False)
    watch.step_done()
    for _ in range(1000):
        watch.pass_time(1)
        for rank in 0, 1:
            done = {"ticks": 0, "busy_seconds": 0, "work": 0}
            watch.pulse(rank, Pulse(excused=rank == 1, waiting=rank == 0, **done))
    assert watch.hangs(1, earlier_hangs=0)
    assert watch.suspects() == [1]


def test_a_job_that_kills_every_node_fails_but_a_lost_rack_does_not():
    world = started(count=40, steps=1000)
    for number in range(1, 40):
        world.kill(f"n{number}")
    assert world.coordinator.state[0] == "Recovering"
    for number in range(40, 60):
        world.silent.add(f"n{number}")
        world.run(31)
        world.join()
    assert world.coordinator.state[:2] == ("Failed", "TrainingFailed")


def test_errors_with_progress_between_them_are_forgiven():
    world = started(steps=300)
    for _ in range(10):
        world.run(20)
        world.fail("error")
    assert world.run_to_end() == "Succeeded"


@pytest.mark.parametrize(("gain", "fails"), [(100, False), (0, True)])
def test_errors_are_forgiven_while_more_of_the_reference_gets_stored(gain, fails):
    world = started(count=1)
    for number in range(10):
        if running := world.job.running:
            done = {"ticks": 1, "busy_seconds": 0, "work": 0, "reference_pairs": 1 + number * gain}
            world.coordinator.pulsed(running, 0, Pulse(excused=False, waiting=False, **done))
            world.fail("error")
    assert (world.coordinator.state[0] == "Failed") == fails


def test_a_broken_collective_is_blamed_on_the_node_that_broke_it():
    world = started()
    world.run(5)
    world.fail("link")
    world.kill("n3")
    world.run(5)
    assert world.warnings() == ["NodeLost"]


def test_a_wrong_result_has_every_node_tested_before_the_next_attempt():
    world = started()
    world.run(5)
    world.unfit.add("n3")
    world.fail("corrupt")
    assert world.run_to_end() == "Succeeded"
    assert sizes(world) == [3, 2]
    assert world.warnings() == ["WrongResult", "SelfTestFailed", "NodeQuarantined"]


def test_a_straggler_is_announced_once_in_each_attempt_with_its_machine():
    world = started(minimum=3, steps=400)
    world.slow.add("n1")
    world.run(150)
    world.fail("error")
    assert world.run_to_end() == "Succeeded"
    notes = [note for note in world.of_kind(act.Announce) if note.reason == "Straggler"]
    assert [note.suspect for note in notes] == [world.job.roster.nodes["n1"].machine] * 2
