"""Runs that are edited, rewound and branched, each against its final spec run unbroken."""

import copy
import gzip
import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from outlast_core.output.history import read_history
from outlast_core.output.log import RunLog
from tests.chaos.oracle import assert_same_outputs, run_unbroken
from tests.jobs import TEXT, assert_same_result, small_job, write_job
from tests.runtime.local_run import LocalRun, kill, outlast
from tests.runtime.test_torchrun import torchrun
from tests.waiting import wait_until

pytestmark = pytest.mark.long

MIX = [{"uri": f"{TEXT}/*coder.py", "weight": 0.3}, {"uri": f"{TEXT}/tool.py", "weight": 0.7}]
MULTI_STEP = {"type": "multiStep", "warmupSteps": 5}


def edited(job, **training):
    job = copy.deepcopy(job)
    job["spec"]["training"] |= training
    return job


def succeeds(*arguments):
    done = outlast(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def stepping(folder, job, past):
    """The engine under torchrun, which starts sooner than `outlast run`, once it is past a step."""
    succeeds("prepare", path := write_job(folder, job))
    engine = torchrun(1, path)

    def has_passed():
        assert engine.poll() is None
        return any(row["step"] > past for row in read_history(job["spec"]["output"]))

    wait_until(has_passed, "a step")
    return engine


def stop(run, output):
    """Returns the step that it has saved."""
    run.process.send_signal(signal.SIGINT)
    assert run.finish() == 130
    return RunLog(output).saved_step


def test_two_phases_and_a_lost_node_between_them(tmp_path):
    output = str(tmp_path / "output")
    # Slow steps, since rounding outgrows the tolerance after a thousand or so.
    job = edited(small_job(output, 10**6), globalBatchSize=63, learningRate=5e-5)
    with stepping(tmp_path, job, past=0) as engine:
        engine.terminate()
    step = RunLog(output).saved_step

    first = {"fromStep": step + 5, "sources": MIX, "globalBatchSize": 61}
    job = edited(job, phases=[first])
    with LocalRun(tmp_path, job, "--set", "spec.nodes.count=2") as run:
        run.wait_for(lambda: run.metrics().get("outlast_step", 0) > step + 15, "the first phase")
        kill(run.node("node-2"))
        run.wait_for(lambda: run.metrics().get("outlast_nodes") == 1, "one node")
        step = RunLog(output).saved_step
        assert "is in" in succeeds("save", output, "--pin")
        assert step < max(RunLog(output).pinned).step
        step = stop(run, output)
        assert run.notices("TrainingEdited")
        assert run.notices("NodeLost")

    too_late = edited(job, phases=[first, {"fromStep": step, "learningRate": 1e-5}])
    refusal = outlast("prepare", write_job(tmp_path, too_late))
    assert (refusal.returncode, f"outlast rewind {output} --step" in refusal.stderr) == (2, True)

    second = {"fromStep": step + 1, "learningRate": 2e-5, "globalBatchSize": 5, "skipSteps": 3}
    job = edited(job, steps=step + 25, phases=[first, second])
    assert torchrun(1, write_job(tmp_path, job)).wait() == 0
    assert_same_outputs(output, run_unbroken(tmp_path, job))
    assert read_history(output)[-1]["stepTokens"] == 5 * 32


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """A job of 50 steps, and its output."""
    job = edited(small_job("unused", 50), schedule=MULTI_STEP)
    return job, run_unbroken(tmp_path_factory.mktemp("short"), job)


def test_a_branch_in_another_layout_outlives_its_parent(short, tmp_path):
    parent, output = shutil.copytree(short[1], tmp_path / "parent"), str(tmp_path / "output")
    long = edited(short[0], steps=100, phases=[{"fromStep": 70, "sources": MIX}])
    branch = copy.deepcopy(long)
    branch["spec"] |= {
        "model": {"fromCheckpoint": {"output": "parent", "step": 40}},
        "nodes": {"workersPerNode": 2},
        "parallelism": {"pp": 2},
        "checkpoint": {"keep": 1, "keepEvery": 29},
        "output": output,
    }
    with LocalRun(tmp_path, branch) as run:
        run.wait_for(lambda: run.metrics_url, "the start")
        assert "Deleted: steps 40, 45" in succeeds("checkpoints", parent, "--prune", "--keep", 1)
        shutil.rmtree(parent)
        assert run.finish() == 0

    history = read_history(output)
    assert {step["pp"] for step in history} == {2}
    assert_same_result(history, read_history(run_unbroken(tmp_path, long))[40:])
    succeeds("report", output, "--to", tmp_path / "report.html")
    log = RunLog(output)
    assert sorted(each.step for each in log.checkpoints) == [40, 58, 80, 87, 90, 100]
    assert sorted(each.step for each in log.pinned) == [40, 58, 87]

    damaged = Path(max(log.checkpoints).uri(output), "rank-00001.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    verified = outlast("checkpoints", output, "--verify", "--json")
    damage = [json.loads(line)["damage"] for line in verified.stdout.splitlines()]
    assert (verified.returncode, damage[:-1]) == (1, [None] * 5)
    assert damage[-1].startswith(f"{damaged} is altered")


def test_a_crash_after_a_rewind_resumes_the_rewound_line(short, tmp_path):
    output = str(shutil.copytree(short[1], tmp_path / "output"))
    succeeds("rewind", output, "--step", 40)
    phase = {"fromStep": 41, "learningRate": 5e-5, "globalBatchSize": 63}
    job = edited(short[0], steps=10**6, phases=[phase], schedule=MULTI_STEP | {"type": "constant"})
    job["spec"]["output"] = output
    with stepping(tmp_path, job, past=40) as engine:
        kill([*psutil.Process(engine.pid).children(recursive=True), engine])
    with LocalRun(tmp_path, job) as run:
        run.wait_for(lambda: run.metrics().get("outlast_step", 0) > 40, "a new step")
        assert run.notices("AttemptStarted")[0].startswith("training from step 40 ")
        trace = json.loads(gzip.decompress(Path(succeeds("profile", output).strip()).read_bytes()))
        assert "aten::mm" in {event.get("name") for event in trace["traceEvents"]}
        run.wait_for(lambda: run.metrics().get("outlast_step", 0) > 60, "twenty steps")
        step = stop(run, output)

    unbroken = read_history(run_unbroken(tmp_path, edited(job, steps=step + 1)))
    assert_same_result(read_history(output), unbroken[:-1])
    assert sorted(each.step for each in RunLog(output).set_aside) == [45, 50]
    succeeds("report", output, "--to", tmp_path / "report.html")
    assert "Rewound" in (tmp_path / "report.html").read_text()
