"""Kept steps, saves on request, and losses where the data changes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.policy.world import started


def saved(world):
    return [checkpoint.step for checkpoint in world.commits]


@settings(max_examples=20)
@given(st.integers(1, 9), st.integers(1, 60), st.sampled_from(["node", "head", "leaving"]))
def test_every_kept_step_is_stored_through_a_fault(every, quarter, fault):
    world = started(steps=24, interval=1000, keep_every=every)
    world.run(quarter / 4)
    if fault == "head":
        world.replace_head()
    elif fault == "node":
        world.kill(world.nodes[0])
    else:
        world.coordinator.node_leaving(world.nodes[0])
    assert world.run_to_end() == "Succeeded"
    assert set(range(every, 25, every)) <= set(saved(world))


def test_a_kept_step_outlasts_an_outage_and_a_lost_node_while_training_goes_on():
    world = started(steps=35, interval=1000, keep_every=20)
    world.store_up = False
    world.run(28)
    assert world.taken[-1] >= 27
    world.kill("n1")
    world.store_up = True
    assert world.run_to_end() == "Succeeded"
    assert saved(world)[0] == 20
    assert world.repeated <= 1


def test_a_request_is_saved_at_once_and_only_once():
    world = started(steps=50, interval=1000, cost=1)
    world.run(10.5)
    world.job.keeper.save_soon(10)
    assert world.run_to_end() == "Succeeded"
    assert (saved(world), world.repeated) == ([11, 50], 0)


def test_the_higher_loss_of_a_new_mix_is_no_spike():
    for new_data_steps, spikes in ([40], False), ([], True):
        world = started(steps=70, new_data_steps=new_data_steps)
        world.loss = lambda step, batch: 3.0 if step < 40 else 5.0
        world.run(60)
        assert ("LossSpike" in world.warnings()) == spikes


def test_no_skip_reaches_back_into_the_mix_before():
    world = started(steps=60, new_data_steps=[40])
    world.loss = lambda step, batch: None if 41 <= batch <= 43 else 3.0
    assert world.run_to_end() == "Succeeded"
    assert [phase.from_step for phase in world.rollback.skipped] == [40]
