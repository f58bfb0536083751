"""`outlast run` with real Ray, through failures, against the unbroken run."""

import re
import shutil
import signal
from itertools import groupby
from pathlib import Path

import pytest

from outlast_core import storage
from outlast_core.output.log import RunLog
from tests.jobs import assert_same_result, small_job, stored_files, write_job
from tests.observability.trackers.boards import assert_tensorboard_agrees
from tests.runtime.local_run import LocalRun, alive, history, kill, outlast
from tests.runtime.ports import assert_listens_on_loopback_only, assert_own_ports_demand_the_token
from tests.waiting import wait_until

OFTEN = {"maxInterval": "300ms", "keep": 2}
NETWORK_SETTINGS = {
    "NCCL_DEBUG": "WARN",
    "NCCL_IB_HCA": "=mlx5_0:1",
    "FI_PROVIDER": "efa",
    "GLOO_DEVICE_TRANSPORT": "TCP",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
}


def stretches(steps, *keys):
    return [value for value, _ in groupby(tuple(step[key] for key in keys) for step in steps)]


def test_an_unbroken_run_learns_and_leaves_a_model(finished_output, unbroken):
    assert [step["step"] for step in unbroken] == list(range(1, 301))
    assert unbroken[-1]["loss"] < unbroken[0]["loss"] - 2
    assert unbroken[-1]["totalTokens"] == 300 * 7 * 32
    assert [s["step"] for s in unbroken if "validationLoss" in s] == list(range(50, 301, 50))
    assert {"config.json", "tokenizer.json"} <= set(storage.names(f"{finished_output}/model"))
    table = outlast("history", finished_output).stdout.splitlines()
    assert table[-1].split()[:2] == ["300", f"{unbroken[-1]['loss']:.4f}"]


def test_a_finished_output_trains_nothing_wherever_it_is_moved(finished_output, tmp_path):
    output = shutil.copytree(finished_output, tmp_path / "moved")
    before = stored_files(output)
    done = outlast("run", write_job(tmp_path, small_job(output, nodes={"count": 2})))
    assert done.returncode == 0
    assert "already complete" in done.stdout
    assert stored_files(output) == before


def test_a_job_on_s3_outlasts_a_rank_and_a_node(s3, tmp_path, unbroken):
    output = f"{s3}/run"
    job = small_job(output, nodes={"count": 3, "min": 2}, checkpoint=OFTEN)
    with LocalRun(tmp_path, job) as run:
        run.wait_for_steps(10, nodes=3)
        metrics = run.metrics()
        assert_listens_on_loopback_only(run)
        assert_own_ports_demand_the_token(run, ["node-1", "node-2", "node-3"])
        kill(run.ranks("node-2"))
        run.wait_for(lambda: run.said.count("AttemptStarted") == 2, "a second attempt")
        run.wait_for_steps(20, nodes=3)
        kill(run.node("node-1"))
        assert run.finish() == 0
    steps = history(output)
    assert_same_result(steps, unbroken)
    assert stretches(steps, "nodes", "dp") == [(3, 3), (2, 2)]
    assert "gradient_norm_by_layer/000" in assert_tensorboard_agrees(output, steps)
    assert "died of SIGKILL" in run.said
    assert "lost node-1" in run.said

    expected = unbroken[int(metrics["outlast_step"]) - 1]
    assert metrics["outlast_loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert metrics["outlast_gradient_norm"] == pytest.approx(expected["gradNorm"], rel=1e-4)
    assert metrics["outlast_learning_rate"] == 2e-4
    assert metrics["outlast_tokens_per_second"] > 0
    assert metrics["outlast_checkpoint_age_seconds"] >= 0

    logs = outlast("logs", output).stdout
    assert re.search(r"^node-1 \| the workers are ready$", logs, re.MULTILINE)
    assert re.search(r"^head \| \[attempt \d+\] Succeeded \(Finished\)", logs, re.MULTILINE)
    kept = [checkpoint.name for checkpoint in RunLog(output).checkpoints]
    assert storage.names(f"{output}/checkpoints") == kept
    assert 2 <= len(kept) <= 4


@pytest.mark.long
def test_ctrl_c_saves_and_a_damaged_checkpoint_falls_back_in_another_layout(tmp_path, unbroken):
    output = tmp_path / "output"
    split = {"nodes": {"count": 2, "workersPerNode": 2}, "parallelism": {"tp": 2, "pp": 2}}
    job = small_job(output, checkpoint=OFTEN, **split)
    with LocalRun(tmp_path, job, environment=NETWORK_SETTINGS) as run:
        run.wait_for_steps(40, nodes=2)
        for rank in run.ranks("node-1")[0], run.ranks("node-2")[1]:
            assert NETWORK_SETTINGS.items() <= rank.environ().items()
        # Tensor and pipeline parallelism make process groups of their own.
        assert_listens_on_loopback_only(run)
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 130
    *_, earlier, newest = RunLog(str(output)).checkpoints
    assert history(output)[-1]["step"] == newest.step
    assert f"step {newest.step} is saved" in run.said

    damaged = output / "checkpoints" / newest.name / "rank-00002.safetensors"
    content = bytearray(damaged.read_bytes())
    content[-5] ^= 1
    damaged.write_bytes(content)
    with LocalRun(tmp_path, small_job(output)) as run:
        assert run.finish() == 0
    assert f"going back to step {earlier.step}" in run.said
    assert damaged.name in run.said
    assert not damaged.exists()
    steps = history(output)
    assert_same_result(steps, unbroken)
    assert stretches(steps, "tp", "pp") == [(2, 2), (1, 1)]


def test_a_run_whose_checkpoints_are_all_gone_never_starts_again(finished_output, tmp_path):
    output = shutil.copytree(finished_output, tmp_path / "output")
    max((output / "log").iterdir()).unlink()
    shutil.rmtree(output / "checkpoints")
    before = history(output)
    done = outlast("run", write_job(tmp_path, small_job(output)))
    assert done.returncode == 1
    assert "there is no earlier checkpoint" in done.stderr
    assert history(output) == before


def test_a_diverging_job_fails_with_the_cause(tmp_path):
    job = small_job(tmp_path / "output")
    job["spec"]["model"]["initStd"] = 1e38
    done = outlast("run", write_job(tmp_path, job))
    assert done.returncode == 1
    assert "step 1 has the loss nan" in done.stderr
    assert not RunLog(str(tmp_path / "output")).checkpoints
    logs = Path(done.stdout.partition("A copy stays in ")[2].strip())
    assert (logs / "head.log").exists()
    shutil.rmtree(logs)


@pytest.mark.long
def test_a_deleted_model_is_written_again(finished_output, tmp_path, unbroken):
    output = shutil.copytree(finished_output, tmp_path / "output")
    before = stored_files(output / "model")
    shutil.rmtree(output / "model")
    assert outlast("run", write_job(tmp_path, small_job(output))).returncode == 0
    assert stored_files(output / "model") == before
    assert history(output) == unbroken


@pytest.mark.long
def test_a_job_outlasts_its_head_its_workers_and_a_needed_node(tmp_path, unbroken):
    output = tmp_path / "output"
    with LocalRun(
        tmp_path, small_job(output, nodes={"count": 2, "min": 2}, checkpoint=OFTEN)
    ) as run:
        faults = [
            lambda: kill(run.head()),
            lambda: kill([run.ranks("node-1")[0].parent()]),
            lambda: kill([p for p in run.node("node-2") if p.name() == "raylet"]),
            lambda: kill(run.node("node-2")[:1]),
        ]
        for attempts, fault in enumerate(faults, start=1):
            run.wait_for_steps(20, nodes=2)
            fault()
            run.wait_for(lambda n=attempts: run.said.count("AttemptStarted") > n, "a new attempt")
        assert run.finish() == 0
    assert_same_result(history(output), unbroken)


@pytest.mark.long
def test_a_killed_command_leaves_nothing_running_and_loses_no_step(tmp_path):
    output = tmp_path / "output"
    with LocalRun(tmp_path, small_job(output, steps=10**6, checkpoint=OFTEN)) as run:
        run.wait_for_steps(20, nodes=1)
        family = run.family()
        run.process.kill()
        wait_until(lambda: not any(map(alive, family)), "the orphans to save and stop")
        assert {path.suffix for path in run.log_folder.iterdir() if path.is_file()} == {".log"}
        shutil.rmtree(run.log_folder)
    assert history(output)[-1]["step"] == max(RunLog(str(output)).checkpoints).step


@pytest.mark.long
def test_a_job_outlasts_the_loss_of_its_shared_memory_and_saves_on_a_hang_up(tmp_path):
    output = tmp_path / "output"
    with LocalRun(tmp_path, small_job(output, steps=10**6, checkpoint=OFTEN)) as run:
        run.wait_for_steps(20, nodes=1)
        shutil.rmtree(run.node("node-1")[0].environ()["OUTLAST_SNAPSHOT_FOLDER"])
        run.wait_for(lambda: run.said.count("AttemptStarted") >= 2, "a new attempt")
        stored = run.metrics()["outlast_checkpoint_step"]
        run.wait_for(lambda: run.metrics()["outlast_checkpoint_step"] > stored, "a checkpoint")
        run.process.send_signal(signal.SIGHUP)
        assert run.finish() == 130
    assert history(output)[-1]["step"] == max(RunLog(str(output)).checkpoints).step
