import pytest

from tests.core.policy.world import sizes, started


@pytest.mark.parametrize(("limit", "tries"), [(0, 1), (1, 2), (None, 3), (7, 8)])
@pytest.mark.parametrize("cause", ["error", "notFinite"])
def test_the_limit_is_how_often_the_job_tries_again_after_its_own_error(limit, tries, cause):
    world = started(minimum=3, backoff_limit=limit, roll_back=False)
    for _ in range(10):
        world.fail(cause, "divides by zero")
    assert world.coordinator.state == ("Failed", "TrainingFailed", "divides by zero")
    assert len(sizes(world)) == tries


@pytest.mark.parametrize("echo", ["error", "link"])
@pytest.mark.parametrize("fault", ["killed", "silent", "unready", "leaving"])
def test_with_no_retries_the_job_outlasts_lost_nodes_and_what_they_cause_in_others(fault, echo):
    world = started(minimum=3, steps=30, backoff_limit=0)
    for _ in range(3):
        world.run(2)
        victim = world.training[-1]
        if fault == "silent":
            world.silent.add(victim)
        # The other ranks notice first.
        world.fail(echo, wait=False)
        world.run(0.5)
        if fault == "killed":
            world.kill(victim)
        elif fault == "unready":
            world.coordinator.node_unready(victim, "its worker died")
        elif fault == "leaving":
            world.coordinator.node_leaving(victim)
        world.run(3)
        assert not world.coordinator.triage.budget.failures
        world.join()
    assert world.run_to_end() == "Succeeded"


def test_with_no_retries_three_evictions_cost_nothing_and_one_exception_fails_the_job():
    world = started(minimum=3, backoff_limit=0)
    for _ in range(3):
        world.run(3)
        world.coordinator.node_leaving(world.training[0])
        world.run(3)
        world.join()
    world.run(3)
    assert (sizes(world), world.repeated, world.warnings()) == ([3] * 4, 0, [])
    world.fail("link", on=1)
    world.fail("error", "divides by zero")
    assert world.run_to_end() == "Failed"
    assert world.coordinator.state[2] == "divides by zero"


def test_a_machine_that_has_crashed_before_earns_an_exception_no_retry():
    world = started(backoff_limit=0)
    for cause in "crash", "crash", "error":
        world.fail(cause)
    assert world.coordinator.state[0] == "Failed"
