"""SFT and DPO through the loss of a node, against the unbroken run."""

import math
import shutil
import time
from itertools import groupby

import pytest

from outlast_core.output.history import read_history
from tests.chain import chain, store_data
from tests.chaos.oracle import assert_same_outputs, assert_tidy, run_unbroken
from tests.chaos.rigged_run import RiggedRun
from tests.runtime.local_run import kill

GENTLE = {"learningRate": 1e-4, "schedule": {"type": "constant", "warmupSteps": 0}}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["SFTJob", "DPOJob"])
def test_a_lost_node_changes_no_result(kind, shared, tmp_path):
    store_data(shared, tmp_path)
    base, *tuned = chain(tmp_path, steps=(30, 50, 50), checkpoint={"maxInterval": "1s"})
    weights = run_unbroken(tmp_path, base)
    job = next(each for each in tuned if each["kind"] == kind)
    job["spec"] |= {"model": {"weights": weights}, "nodes": {"count": 3}}
    job["spec"]["training"] |= GENTLE
    unbroken, output = run_unbroken(tmp_path, job), job["spec"]["output"]

    with RiggedRun(tmp_path, job) as run:
        run.wait_for_members(3)
        run.advance(12)
        run.wait_for(run.stored_step, "a checkpoint")
        metrics = run.metrics()
        # From here on the job has only its own output, for DPO's reference too.
        shutil.rmtree(weights)
        now = time.time()
        kill(run.node(run.members[0]))
        run.advance(10, formed_after=now)
        assert run.finish() == 0

    steps = read_history(output)
    assert [nodes for nodes, _ in groupby(step["nodes"] for step in steps)] == [3, 2]
    assert_same_outputs(output, unbroken)
    assert_tidy(output)
    assert ("outlast_reward_accuracy" in metrics) == (kind == "DPOJob")
    if kind == "DPOJob":
        assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
        margins = [step["rewardMargin"] for step in read_history(unbroken)]
        assert [step["rewardMargin"] for step in steps] == pytest.approx(margins, abs=1e-4)
        assert margins[-1] > 0.1
