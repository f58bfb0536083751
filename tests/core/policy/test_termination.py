"""SIGTERM for every pod of a job: a preemption, a suspension, a deletion or a rollout."""

from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_core.policy import actions as act
from tests.core.policy.world import started

WORKERS = ["n1", "n2", "n3", "n4"]
PAUSES = st.lists(st.sampled_from([0, 0, 0.25, 0.5, 1, 2]), min_size=5, max_size=5)


def stored_step(world):
    return max(world.commits).step if world.commits else 0


def terminate(world, pods, pauses):
    for pod, pause in zip(pods, pauses, strict=False):
        if pod == "head":
            world.coordinator.stop()
        elif pod in world.nodes:
            world.coordinator.node_leaving(pod)
        world.settle()
        world.run(pause)
    for _ in range(40):
        if not world.nodes:
            return
        world.run(0.25)
    raise AssertionError(f"{world.nodes} were never released")


def assert_resumes(world):
    world.join(4)
    assert world.run_to_end() == "Succeeded"
    assert world.taken == list(range(1, 31))
    assert not world.warnings()


@settings(max_examples=80)
@given(st.permutations(WORKERS), PAUSES, st.integers(1, 4), st.integers(0, 20), st.booleans())
def test_a_preempted_job_stores_its_last_step_and_resumes_from_it(pods, pauses, low, ticks, seldom):
    world = started(count=4, minimum=low, steps=30, interval=1000, cost=1 if seldom else 0.001)
    world.run(ticks / 4)
    terminate(world, pods, pauses)
    assert stored_step(world) == len(world.taken)
    assert_resumes(world)


@settings(max_examples=80)
@given(st.permutations(["head", *WORKERS]), PAUSES, st.integers(1, 4), st.integers(0, 20))
def test_the_head_and_the_workers_may_be_ended_in_any_order(pods, pauses, low, ticks):
    world = started(count=4, minimum=low, steps=30, interval=1000, cost=1)
    world.run(ticks / 4)
    terminate(world, pods, pauses)
    assert world.coordinator.state[0] == "Suspended"
    assert stored_step(world) == len(world.taken)
    world.replace_head()
    assert_resumes(world)


def test_a_job_below_min_keeps_every_holder_until_its_one_upload_is_through():
    world = started(count=4, minimum=4, steps=30, interval=1000)
    world.run(5.5)
    world.kill("n4")
    for node in "n1", "n2", "n3":
        world.coordinator.node_leaving(node)
        world.settle()
        assert not world.of_kind(act.Release)
    world.run(1)
    assert (world.nodes, stored_step(world)) == ([], 5)
    assert len(world.of_kind(act.Upload)) == 1


def test_a_node_whose_state_others_hold_need_not_wait_for_a_store_that_is_down():
    world = started(minimum=3, interval=1000)
    world.store_up = False
    world.run(5)
    world.coordinator.node_leaving("n1")
    world.run(3)
    assert world.nodes == ["n2", "n3"]
