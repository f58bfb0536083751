import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_core.output.experience import Experience
from outlast_core.policy import actions as act
from outlast_core.policy.intervals import Intervals
from outlast_core.policy.partners import partner
from tests.core.policy.world import World, started

DAY = 86_400


@pytest.mark.parametrize("cost", [0.001, 1])
def test_checkpoints_are_at_most_the_interval_apart(cost):
    world = started(steps=200, interval=30, cost=cost)
    assert world.run_to_end() == "Succeeded"
    gaps = [later - earlier for earlier, later in pairwise(world.commits.values())]
    assert all(25 <= gap <= 30 for gap in gaps[:-1])
    assert world.taken == list(range(1, 201))


@pytest.mark.parametrize(("cost", "gap"), [(0.001, 1), (0.05, 5), (0.3, 30)])
def test_snapshots_take_a_hundredth_of_the_time_at_most(cost, gap):
    world = started(steps=200, interval=1000, cost=cost)
    world.run_to_end()
    steps = sorted({copy.share.snapshot.step for copy in world.of_kind(act.Copy)})
    assert steps[0] == 1
    assert all(gap <= later - earlier <= gap + 1 for earlier, later in pairwise(steps[:-1]))


@given(st.integers(2, 200))
def test_each_node_holds_the_copy_of_one_other(nodes):
    partners = [partner(place, nodes) for place in range(nodes)]
    assert sorted(partners) == list(range(nodes))
    assert all(other != place for place, other in enumerate(partners))


def test_a_copy_goes_to_another_machine():
    world = World(count=4)
    for machine in "abab":
        world.join(machine=machine)
    world.run(5.5)
    world.kill("n1", "n3")
    assert world.of_kind(act.Launch)[-1].start.step == 5


@pytest.mark.parametrize("moment", [20, 20.25, 20.5])
def test_a_lost_node_costs_a_step_at_most_even_with_the_store_down(moment):
    world = started(interval=1000)
    world.store_up = False
    world.run(moment)
    world.kill("n2")
    world.run(10)
    assert world.taken[-1] >= 29
    assert world.repeated <= 1


def test_losing_both_holders_of_a_share_falls_back_to_the_store():
    world = started(count=4)
    world.run(25)
    world.kill("n1", "n3")
    world.run(3)
    launch = world.of_kind(act.Launch)[-1]
    assert (launch.start, launch.sources) == (max(world.commits), ())
    assert "SnapshotLost" in world.warnings()
    assert world.job.experience.uncovered_failures == 1


def test_a_copy_that_fails_because_its_source_is_dying_does_not_give_up_the_snapshot_before():
    world = started(interval=1000)
    world.run(20.5)
    world.unreachable.add("n2")
    world.run(5)
    world.kill("n2")
    assert world.of_kind(act.Launch)[-1].start.step == 20


def test_copies_that_keep_failing_are_reported_once_and_checkpoints_go_on():
    world = started(interval=20)
    world.unreachable.add("n2")
    assert world.run_to_end() == "Succeeded"
    assert world.warnings() == ["SnapshotNotCopied"]
    assert len(world.commits) >= 4


def test_nodes_that_come_back_one_by_one_after_a_break_in_the_network_lose_nothing():
    world = started(count=4, steps=300, interval=1000)
    world.run(200.5)
    world.silent |= set(world.nodes)
    world.run(15)
    for name in "n1", "n2", "n3", "n4":
        world.connect(name)
        world.run(8)
    assert world.run_to_end() == "Succeeded"
    assert not world.repeated


def test_a_job_that_fails_stores_its_newest_step_first():
    world = started(fits_on=3, interval=1000)
    world.run(20)
    world.job.roster.count = 2
    assert world.run_to_end() == "Failed"
    assert max(world.commits).step == world.taken[-1]


def test_a_new_head_goes_on_from_what_the_nodes_hold():
    world = started(interval=1000)
    world.run(20)
    world.replace_head()
    assert world.run_to_end() == "Succeeded"
    assert not world.repeated


def test_a_damaged_snapshot_is_given_up_and_a_damaged_last_checkpoint_is_made_again():
    world = started(steps=30)
    world.run(15.5)
    world.fail("crash")
    for _ in range(3):
        world.fail("damaged")
    first, second = world.of_kind(act.Launch)[1:3]
    assert all(one != other for one, other in zip(first.sources, second.sources, strict=True))
    while not world.job.running or world.job.running.launch.task != "export":
        world.run(0.25)
    del world.commits[max(world.commits)]
    world.fail("damaged")
    assert world.run_to_end() == "Succeeded"
    assert world.warnings() == [*["RankFailed"] * 3, "SnapshotLost", "CheckpointDamaged"]
    assert world.taken.count(30) == 2


def test_training_goes_on_while_the_store_is_down_but_does_not_succeed():
    world = started(steps=60)
    world.store_up = False
    world.run(200)
    assert world.taken == list(range(1, 61))
    assert world.coordinator.state[0] == "Running"
    assert world.job.keeper.saves.behind.reason == "StoreUnavailable"
    world.store_up = True
    assert world.run_to_end() == "Succeeded"


def test_saves_catch_up_after_an_outage():
    world = started(steps=300)
    world.store_up = False
    world.run(100)
    world.store_up = True
    world.run(3)
    assert max(world.commits).step >= 100
    assert world.job.keeper.saves.behind is None
    assert world.warnings() == ["StoreUnavailable"]


def test_losses_more_frequent_than_the_interval_still_let_the_job_save_and_finish():
    world = started(count=1, steps=400, interval=100)
    for number in range(1, 30):
        world.run(40)
        world.kill(f"n{number}")
        world.join()
    assert world.run_to_end() == "Succeeded"


def test_lost_time_is_booked_to_its_cause():
    world = started(minimum=3, steps=200, interval=1000, cost=0)
    world.run(50.5)
    world.kill("n1")
    world.run(30)
    world.join()
    world.run_to_end()
    experience = world.job.experience
    assert experience.lost_seconds["node"] == pytest.approx(30)
    assert experience.useful_seconds == pytest.approx(199)
    assert world.job.timesheet.goodput == pytest.approx(199 / 230)


def tuned(nodes, days, failures, uncovered=0, longest=math.inf):
    experience = Experience(
        node_seconds=nodes * days * DAY, failures=failures, uncovered_failures=uncovered
    )
    intervals = Intervals(experience, longest)
    intervals.nodes = nodes
    intervals.measured("upload", 2.0)
    return intervals


def test_the_time_to_failure_starts_from_the_prior_and_follows_the_evidence():
    assert tuned(64, 0, 0).mean_time_to_failure == pytest.approx(1000 / 6.5 / 64 * DAY)
    assert tuned(64, 300, 30).mean_time_to_failure == pytest.approx(10 * DAY, rel=0.05)
    assert tuned(4, 0.5, 24).mean_time_to_failure == pytest.approx(1800, rel=0.05)


def test_only_failures_that_memory_does_not_cover_shorten_the_checkpoint_interval():
    assert tuned(4, 0.5, 25, uncovered=25).checkpoint == pytest.approx(math.sqrt(2 * 2 * 1800))
    assert tuned(1, 0.5, 25).checkpoint == pytest.approx(math.sqrt(2 * 2 * 1800))
    assert tuned(4, 0.5, 25, longest=300).checkpoint == 300
