import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_core.policy import actions as act
from outlast_core.policy.spikes import Losses, Step
from tests.core.policy.world import started


@given(st.integers(), st.floats(0.001, 0.6), st.integers(10, 300))
def test_noise_warm_up_outliers_and_a_drop_of_the_rate_are_no_spike(seed, noise, warm_up):
    draw, losses = random.Random(seed), Losses([])
    for step in range(1, 500):
        loss = 2 + 9 * math.exp(-((step / warm_up) ** 2)) - 0.5 * (step > 400)
        loss += draw.gauss(0, noise) + 3 * (draw.random() < 0.02)
        assert losses.add(Step(step, loss, 1)) is None


def test_a_spike_that_goes_away_in_the_replay_points_at_the_hardware():
    world = started()
    world.loss = lambda step, _: 3 + (step >= 45 and not world.rollback)
    assert world.run_to_end() == "Succeeded"
    assert world.warnings() == ["LossSpike", "RolledBack", "HardwareSuspected"]
    assert world.of_kind(act.Launch)[1].start.step < 44
    assert not world.rollback.skipped


@pytest.mark.parametrize("bad", [range(45, 53), range(45, 75), range(45, 150)], ids=str)
def test_batches_whose_spike_returns_are_skipped_and_never_come_back(bad):
    world, seen = started(), {}

    def loss(step, batch):
        seen[step] = batch
        return 3 + (batch in bad)

    world.loss = loss
    assert world.run_to_end() == "Succeeded"
    assert not set(seen.values()) & set(bad)
    assert len(world.rollback.skipped) == 1
    assert "BatchesSkipped" in world.warnings()
    assert "HardwareSuspected" not in world.warnings()


def test_a_batch_that_is_not_finite_is_the_only_one_skipped_also_across_heads():
    world = started()
    world.loss = lambda _, batch: None if batch == 37 else 3
    while not world.rollback:
        world.run(0.25)
    world.replace_head()
    assert world.run_to_end() == "Succeeded"
    assert [(p.from_step, p.skip_steps) for p in world.rollback.skipped] == [(37, 1)]


def test_a_spike_that_no_skip_cures_fails_the_job():
    world = started()
    world.loss = lambda step, _: 3 + (step >= 45)
    assert world.run_to_end() == "Failed"
    assert world.warnings().count("RolledBack") == 4
    assert "a replay and 3 skips" in world.coordinator.state[2]


@pytest.mark.parametrize(("loss", "phase"), [(4, "Succeeded"), (None, "Failed")])
def test_a_job_may_ask_for_an_alert_only(loss, phase):
    world = started(roll_back=False)
    world.loss = lambda step, _: loss if step >= 45 else 3
    assert world.run_to_end() == phase
    assert world.warnings() == (["LossSpike"] if loss else ["NotFinite"] * 2)
    assert not world.rollback


@pytest.mark.parametrize(
    ("loss", "phase", "then"),
    [
        (lambda world: 3 + (not world.rollback), "Succeeded", ["HardwareSuspected"]),
        (lambda world: 4, "Succeeded", ["LossSpike"]),
        (lambda world: None, "Failed", ["NotFinite"] * 2),
    ],
    ids=["goes away", "returns", "not finite"],
)
def test_a_job_that_may_not_skip_replays_once(loss, phase, then):
    world = started(skip=False)
    world.loss = lambda step, _: loss(world) if step >= 45 else 3
    assert world.run_to_end() == phase
    assert world.warnings()[1:] == ["RolledBack", *then]
    assert not world.rollback.skipped
