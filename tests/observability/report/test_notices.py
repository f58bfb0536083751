"""The report reads its causes from the records of the head, and from nothing else."""

import subprocess
import sys

from outlast_api.log_lines import LogLine
from outlast_observability.report.page import summaries_of
from outlast_observability.report.run import read_run
from tests.observability.report.script import START, Script

HEAD = """
import logging, sys
from outlast_api.launch import HeadSettings
from outlast_runtime import processes
from outlast_runtime.log_capture import LogCapture
from outlast_runtime.supervisor import Supervisor

class Failing(Supervisor):
    async def _run_job(self):
        self._logs.store_in(sys.argv[1])
        self._progress.announce("AttemptStarted", "training from step 0")
        self._progress.announce("NodeLost", "lost node-3: its connection closed", True, "gpu-a")
        print(sys.argv[2], flush=True)
        logging.warning("a record holds\\n%s", sys.argv[2], extra={"reason": "NodeLost"})
        self._state = ("Failed", "TrainingFailed", "rank 0 on node-1: boom")
        self._terminated.set()

ports = {"control_port": 0, "metrics_port": 0, "ray_port": 0}
job = '{"kind": "PretrainJob", "metadata": {"name": "demo"}}'
settings = HeadSettings(token="0" * 32, address="127.0.0.1", job=job, **ports)
head = Failing(settings, LogCapture("head"))
processes.run_service(head.serve, on_termination=head.terminate)
"""


def test_what_a_real_head_logs_is_understood(tmp_path):
    output = Script(tmp_path).store()
    lookalike = LogLine(time=0, node="head", reason="NodeLost", message="from the data").encode()
    subprocess.run([sys.executable, "-c", HEAD, output, lookalike], check=True)
    assert [notice[1:] for notice in read_run(output).notices] == [
        ("AttemptStarted", "training from step 0", False, "", ""),
        ("NodeLost", "lost node-3: its connection closed", True, "", "gpu-a"),
        ("TrainingFailed", "rank 0 on node-1: boom", False, "Failed", ""),
    ]


def test_a_run_is_named_by_its_job_unless_that_tells_no_two_apart(tmp_path):
    def names(*jobs):
        scripts = [Script(tmp_path / f"{len(jobs)}/out-{i}").claim() for i in range(len(jobs))]
        said = (s.say("AttemptStarted: x", job=job) for s, job in zip(scripts, jobs, strict=True))
        return [each.name for each in summaries_of([script.store() for script in said], START)]

    assert names("llm", None, "sft") == ["llm", "out-1", "sft"]
    assert names("llm", "llm") == ["out-0", "out-1"]
