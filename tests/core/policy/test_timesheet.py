import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_core.output.experience import Experience, Interruption
from outlast_core.policy.job_state import JobState
from outlast_core.policy.past import Past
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


@pytest.mark.parametrize(
    ("died", "nodes_since", "lost", "failures"),
    [
        (True, 0, {"head": 55}, {"head": 1}),
        (False, 0, {"handover": 55}, {}),
        (True, 75, {"head": 5}, {"head": 1}),
        (True, None, {"head": 5}, {"head": 1}),
        (False, 75, {"start": 5}, {}),
    ],
)
def test_the_time_between_heads_is_lost_if_the_job_held_nodes(died, nodes_since, lost, failures):
    first = Timesheet(experience := Experience(), 0, now=0)
    for step, seconds in (1, None), (2, 10):
        first.step_done(step, seconds, now=10 * step)
    experience.head_at_work, experience.lost_seconds = died, {}
    second = Timesheet(experience, 2, now=70, nodes_since=nodes_since)
    assert experience.progressed_at == (20 if nodes_since == 0 else 70)
    second.step_done(3, None, now=85)
    assert (experience.lost_seconds, experience.failed_attempts) == (lost, failures)
    marks = {cause: each.time for cause, each in experience.interruptions.items()}
    assert marks == dict.fromkeys(lost.keys() - {"start"}, 20)


def test_the_failure_that_ends_a_job_counts_too():
    world = started(backoff_limit=0)
    world.run(5)
    world.fail("error", on=2)
    assert world.run_to_end() == "Failed"
    assert world.job.experience.failed_attempts == {"rank": 1}
    assert world.job.experience.interruptions["rank"].machine == "n3"


def test_the_damage_that_ends_a_job_counts_too():
    world = started(steps=300)
    world.run(100)
    world.replace_head()
    while not world.job.verdict:
        if world.job.running and not world.job.running.launch.sources:
            del world.commits[max(world.commits)]
        world.fail("damaged")
    assert world.job.verdict.reason == "CheckpointDamaged"
    fallbacks = sum(map(world.warnings().count, ["SnapshotLost", "CheckpointDamaged"]))
    assert world.job.experience.failed_attempts["store"] == fallbacks + 1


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
                sheet = Timesheet(experience, step, now, nodes_since=0)
            case "resize":
                sheet.paused("resize", now)
            case "save":
                sheet.spent_on_saving(seconds)
            case _:
                sheet.failed(event, now)
        assert all(experience.lost_seconds[cause] >= lost for cause, lost in before.items())
    assert experience.useful_seconds + sum(experience.lost_seconds.values()) == pytest.approx(now)
    assert sum(experience.failed_attempts.values()) == sum(e in FAULTS for e, _ in events)


@pytest.mark.parametrize("died", [False, True])
@pytest.mark.parametrize(("nodes_since", "word"), [(0, "HeadReplaced"), (75, "HeadResumed")])
def test_a_new_head_announces_how_it_counts_the_time_before_it(died, nodes_since, word):
    experience = Experience(booked_until=20, head_at_work=died)
    past = Past(epoch=2, experience=experience, nodes_since=nodes_since)
    job = JobState(
        steps=9, count=1, minimum=1, workers=1, max_interval=9, plan=None, past=past, now=80
    )
    assert [note.reason for note in job.outbox.take()] == ["HeadLost"] * died + [word]
