"""What the report says of the time left, the nodes needed and the network."""

import random
from itertools import pairwise

import pytest

from outlast_core.planning.devices import known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.policy import actions as act
from outlast_core.policy.pace import Pace
from tests.core.policy.world import World, started

WIDE, NARROW = (Layout(dp=dp, tp=1, stage_layers=(1,), micro_batch_size=1) for dp in (4, 2))


def test_the_time_left_lasts_through_a_recovery_but_not_through_a_wait_for_nodes():
    world = started(minimum=2)
    assert world.coordinator.seconds_left is None
    world.run(20.5)
    assert world.coordinator.seconds_left == 80
    world.fail("crash")
    assert world.coordinator.seconds_left == 80
    world.kill("n1")
    world.run(1)
    world.kill("n2")
    assert world.coordinator.seconds_left is None


def test_the_pace_is_steady_through_noise_and_a_stall_and_follows_a_new_layout_at_once():
    pace, generator = Pace(), random.Random(0)
    expected = []
    for step in range(1, 400):
        pace.step_done(step, 600 if step == 300 else generator.uniform(7, 13), WIDE)
        expected.append(pace.seconds_until(1000) / (1000 - step))
    assert all(abs(later / earlier - 1) < 0.025 for earlier, later in pairwise(expected[20:]))
    assert expected[-1] == pytest.approx(10, rel=0.05)
    pace.step_done(400, 20, NARROW)
    assert pace.seconds_until(1000) == 20 * 600


@pytest.mark.parametrize(("minimum", "fits_on", "needed"), [(3, 1, 3), (2, 5, 5), (1, 8, 8)])
def test_a_waiting_job_says_how_few_nodes_would_do(minimum, fits_on, needed):
    world = World(count=8, minimum=minimum, fits_on=fits_on)
    world.settle()
    assert world.coordinator.nodes_needed is None
    world.join()
    assert world.coordinator.nodes_needed == needed
    world.kill("n1")
    assert world.coordinator.nodes_needed == needed
    world.join(needed)
    world.run(31)
    assert (len(world.training), world.coordinator.nodes_needed) == (needed, None)


@pytest.mark.parametrize(
    ("chosen", "shown", "warnings"),
    [
        (["NCCL/IB", "NCCL/IB", None], "NCCL/IB", 0),
        (["NCCL/IB", "NCCL/Socket", "NCCL/Socket"], "NCCL/Socket", 1),
        (["NCCL/Libfabric", "NCCL/Libfabric/tcp"], "NCCL/Libfabric/tcp", 1),
        (["NCCL/Socket"], None, 0),
    ],
)
def test_the_worst_transport_is_shown_and_sockets_are_warned_of_once(chosen, shown, warnings):
    world = World(count=len(chosen))
    world.device = known_gpu("h100-80gb")
    for number, transport in enumerate(chosen):
        world.connect(f"n{number}")
        world.job.roster.nodes[f"n{number}"].transport = transport
    world.run(2)
    world.fail("crash")
    assert world.job.transports.in_use == shown
    notes = [note for note in world.of_kind(act.Announce) if note.reason == "SlowTransport"]
    assert [note.warning and "(n1" in note.message for note in notes] == [True] * warnings


def test_cpus_talk_through_gloo():
    assert started().job.transports.in_use == "gloo"
