"""The engine and checkpoints with no Ray."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from outlast_core.output.history import read_history
from outlast_core.output.log import RunLog
from tests.jobs import assert_same_result, small_job, write_job
from tests.runtime.local_run import history, outlast
from tests.waiting import wait_until


def torchrun(workers, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.Popen(
        [*launcher, *place, "-m", "outlast_train", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )


@pytest.mark.long
def test_a_job_stops_and_resumes_in_another_layout(tmp_path, unbroken):
    output = tmp_path / "output"
    job = write_job(tmp_path, small_job(output, checkpoint={"maxInterval": "300ms"}))
    assert outlast("prepare", job).returncode == 0

    first = torchrun(2, job, "--set=spec.nodes.count=2", "--set=spec.parallelism.pp=2")
    wait_until(lambda: first.poll() is not None or RunLog(str(output)).checkpoints, "a checkpoint")
    first.send_signal(signal.SIGTERM)
    first.wait()
    stopped_at = max(RunLog(str(output)).checkpoints).step
    assert read_history(str(output))[-1]["step"] == stopped_at

    assert torchrun(2, job).wait() == 0
    steps = history(output)
    assert_same_result(steps, unbroken)
    assert [(step["dp"], step["pp"]) for step in steps[stopped_at - 1 :][:2]] == [(1, 2), (2, 1)]
    assert RunLog(str(output)).finished
    assert (output / "model" / "config.json").exists()
