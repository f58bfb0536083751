import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_core.output.experience import Experience, Interruption
from outlast_core.policy.timesheet import FAULTS, Timesheet
from tests.core.policy.world import started


def test_a_failure_is_counted_with_its_machine_and_its_cost():
    world = started(minimum=3, steps=200, interval=1000, cost=0)
    experience = world.job.experience
    for wait, node in (30, "n1"), (7, "n2"):
        world.run(20.5)
        world.kill(node)
        killed_at = world.now
        world.run(wait)
        world.join()
        world.run(4.5)
        assert experience.interruptions == {"node": Interruption(time=killed_at, machine=node)}
        assert experience.recovery_seconds == pytest.approx(wait, abs=1)
    assert experience.failed_attempts == {"node": 2}


@pytest.mark.parametrize(
    ("cause", "details", "counted_as", "machine"),
    [
        ("crash", {}, "rank", "n2"),
        ("corrupt", {"rank": 2}, "numerics", "n3"),
        ("corrupt", {}, "numerics", ""),
        ("memory", {}, "memory", ""),
        ("store", {}, "store", ""),
    ],
)
def test_only_a_known_culprit_is_named(cause, details, counted_as, machine):
    world = started()
    world.run(5)
    world.fail(cause, on=1, **details)
    assert world.job.experience.interruptions == {counted_as: Interruption(time=5, machine=machine)}
    assert world.job.experience.failed_attempts == {counted_as: 1}


def test_a_resize_is_marked_but_a_stop_is_not_and_neither_is_a_failure():
    world = started()
    world.run(5)
    world.job.roster.count = 2
    world.run(10)
    resized = dict(world.job.experience.interruptions)
    world.coordinator.stop()
    assert world.run_to_end() == "Suspended"
    assert list(resized) == ["resize"]
    assert world.job.experience.interruptions == resized
    assert world.job.experience.failed_attempts == {}


def test_the_time_without_a_head_is_lost_only_if_it_died():
    first = Timesheet(died := Experience(), 0, now=0)
    first.step_done(1, None, now=10)
    suspended = died.model_copy(update={"booked_until": None}, deep=True)
    for experience in died, suspended:
        Timesheet(experience, 1, now=70).step_done(2, None, now=75)
    assert (died.lost_seconds, died.failed_attempts) == ({"start": 10, "head": 65}, {"head": 1})
    assert (died.recovery_seconds, died.interruptions["head"].time) == (65, 10)
    assert (suspended.lost_seconds, suspended.failed_attempts) == ({"start": 15}, {})


EVENTS = st.sampled_from([*FAULTS, "step", "step", "repeat", "resize", "save"])


@given(st.lists(st.tuples(EVENTS, st.floats(0, 100))))
def test_every_second_is_counted_once_and_no_counter_falls(events):
    experience, now, step = Experience(), 0.0, 0
    sheet = Timesheet(experience, step, now)
    for event, seconds in [*events, ("step", 0)]:
        before, now = dict(experience.lost_seconds), now + seconds
        match event:
            case "step" | "repeat":
                step += event == "step"
                sheet.step_done(step, seconds, now)
            case "head":
                sheet = Timesheet(experience, step, now)
            case "resize":
                sheet.paused(now, for_good=False)
            case "save":
                sheet.spent_on_saving(seconds)
            case _:
                sheet.failed(event, now)
        assert all(experience.lost_seconds[cause] >= lost for cause, lost in before.items())
    assert experience.useful_seconds + sum(experience.lost_seconds.values()) == pytest.approx(now)
    assert sum(experience.failed_attempts.values()) == sum(e in FAULTS for e, _ in events)
