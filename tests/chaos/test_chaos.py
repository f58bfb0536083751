"""Seeded runs through many faults. CHAOS_SEED gives another order, and other victims."""

import os
import time
from random import Random

import pytest

from tests.chaos.corpus import chaos_job
from tests.chaos.faults import Glitch, InRecovery, InRollback, Signal, strike_the_end
from tests.chaos.oracle import assert_ends_as_if_unbroken
from tests.chaos.rigged_run import RiggedRun, assert_levels_off

SEED = int(os.environ.get("CHAOS_SEED", "0"))
OFTEN = {"maxInterval": "1s"}
THAW, KILL_LATER = "freeze, then thaw", "freeze, then kill"

# After these the nodes stay warm, so each takes a second or two.
CRASHES = [
    *(Signal("kill", "rank", at) for at in ("forward", "gradients", "totals", "update", "save")),
    InRecovery(Signal("kill", "rank", "form")),
    InRecovery(Signal("kill", "rank", "load")),
]
BLINKS = [
    Signal("blink", "rank", "save"),
    Signal("blink", "fork server", "forward"),
    Signal("blink", "agent", "upload"),
    Signal("blink", "node", "totals"),
    Signal("blink", "pair", "update"),
]
WRONG_RESULTS = [
    Glitch("garbage", "totals"),
    Glitch("garbage", "gradients"),
    Glitch("huge gradient", "forward"),
    Glitch("NaN gradient", "forward"),
]
LOSSES = [
    Signal("kill", "every rank", "save"),
    Signal("kill", "every rank", "totals"),
    Signal(THAW, "rank", "save"),
    Signal(KILL_LATER, "rank", "gradients"),
    Signal("kill", "fork server", "update"),
    Signal("kill", "fork server", "save"),
    Signal(THAW, "fork server", "forward"),
    Signal("kill", "agent", "upload"),
    Signal(THAW, "agent", "upload"),
    Signal(KILL_LATER, "agent", "totals"),
    Signal("kill", "node", "save"),
    Signal(THAW, "node", "update"),
    Signal(THAW, "node", "upload"),
    Signal(KILL_LATER, "node", "forward"),
    Signal(THAW, "pair", "save"),
    Signal("blink", "head", "commit"),
    Signal("kill", "head", "commit"),
    Signal(THAW, "head", "update"),
    Signal("blink", "everything", "save"),
    Signal("kill", "everything", "upload"),
    InRecovery(Signal("kill", "node", "load")),
    InRecovery(Signal(THAW, "node", "form")),
    InRollback(Signal("kill", "rank", "update")),
    InRollback(Signal("kill", "head", "update")),
    Glitch("hang", "forward", "RankHung"),
]
SOME_LOSSES = [
    Signal("kill", "head", "commit"),
    Signal(THAW, "node", "save"),
    Signal("kill", "agent", "upload"),
]
PAIR = Signal("kill", "pair", "forward")


def shuffled(random, faults):
    return random.sample(faults, len(faults))


def inflict(run, random, fault):
    began = time.monotonic()
    print(time.strftime("%X"), f"step {run.highest_step} on {run.members}: {fault}", flush=True)
    fault.inflict(run, random)
    print(f"    went on after {time.monotonic() - began:.1f} s")


@pytest.mark.parametrize(
    "losses",
    [
        pytest.param([], id="of ranks"),
        pytest.param(SOME_LOSSES, id="of nodes", marks=pytest.mark.long),
    ],
)
def test_a_job_outlasts_a_short_run_of_faults(tmp_path, losses):
    random = Random(SEED)
    job = chaos_job(tmp_path, 160, nodes={"count": 3}, checkpoint=OFTEN)
    faults = [
        *shuffled(random, CRASHES[3:] + BLINKS[3:] + WRONG_RESULTS[:1]),
        InRollback(Signal("kill", "rank", "update")),
        *losses,
    ]
    with RiggedRun(tmp_path, job) as run:
        run.wait_for_members(3)
        run.advance(30)
        for fault in faults:
            inflict(run, random, fault)
        strike_the_end(run, random, [Signal("kill", "rank", at) for at in ("update", "export")])
        assert run.finish() == 0
    assert_ends_as_if_unbroken(tmp_path, job)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_job_outlasts_a_hundred_faults(tmp_path):
    random, footprints = Random(SEED), []
    job = chaos_job(tmp_path, 600, nodes={"count": 4, "min": 2}, checkpoint=OFTEN)
    with RiggedRun(tmp_path, job) as run:
        run.wait_for_members(4)
        run.advance(30)
        inflict(run, random, PAIR)
        # One node is spared at first, so that a leak in its agent would add up.
        run.board.set(immune=(witness := run.members[0]))
        for fault in shuffled(random, 3 * CRASHES + BLINKS):
            inflict(run, random, fault)
            footprints.append(run.footprint(run.node(witness)[0]))
        assert_levels_off(footprints)
        run.board.set(immune=None)
        for fault in shuffled(random, 3 * CRASHES + BLINKS + WRONG_RESULTS + LOSSES):
            inflict(run, random, fault)
        ending = [("node", "update"), ("rank", "save"), ("rank", "export")]
        strike_the_end(run, random, [Signal("kill", target, at) for target, at in ending])
        assert run.finish() == 0
    print(f"{(faults := len(run.board.events('sprung')))} faults")
    assert faults >= 100
    assert_ends_as_if_unbroken(tmp_path, job)
