"""`outlast run` with default settings, watched as a user would: by its history and its metrics."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families
from recovery_trial import LEARNING_RATE, NODES, SIZES, TEXT, Figures, Size, Step, scratch

from outlast_api import launch
from outlast_observability.metrics import JOB_LABELS


def job_of(size: Size, output: Path) -> dict[str, Any]:
    return {
        "apiVersion": "training.outlast.dev/v1alpha1",
        "kind": "PretrainJob",
        "metadata": {"name": "recovery"},
        "spec": {
            "model": {"preset": size.preset, "tokenizer": "bytes"},
            "data": {"sequenceLength": size.length, "sources": [{"uri": f"{TEXT}/*.py"}]},
            "training": {
                "steps": 100_000,
                "globalBatchSize": size.rows,
                "learningRate": LEARNING_RATE,
                "schedule": {"type": "constant", "warmupSteps": 0},
                "precision": "fp32",
            },
            "nodes": {"count": NODES, "min": NODES - 1, "gpusPerNode": 0, "workersPerNode": 1},
            "output": str(output),
        },
    }


class OutlastRun:
    def __init__(self, folder: Path, size: Size) -> None:
        self._output, self._log, job = folder / "output", folder / "run.log", folder / "job.yaml"
        job.write_text(json.dumps(job_of(size, self._output)))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        command = [sys.executable, "-m", "outlast", "run", job, f"--metrics-port={self._port}"]
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
            )

    @property
    def cycle_seconds(self) -> float:
        return self.metrics().get("outlast_snapshot_interval_seconds", 0.0)

    def steps(self) -> list[Step]:
        """From the files, since `outlast history` hides a step that was taken again."""
        if self._process.poll() is not None:
            raise RuntimeError(f"`outlast run` ended:\n{self._log.read_text()}")
        files = self._output.glob("history/*.jsonl")
        steps = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        return sorted(steps, key=lambda step: step["time"])

    def node(self, index: int) -> psutil.Process:
        name = launch.variable("node"), f"node-{index + 1}"
        return next(child for child in self._process.children() if name in child.environ().items())

    def metrics(self) -> dict[str, float]:
        """A labelled sample's key is `name/value`."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._port}/metrics", timeout=30) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {
            "/".join([s.name, *(v for k, v in s.labels.items() if k not in JOB_LABELS)]): s.value
            for s in samples
        }

    def phases(self, fault_time: float) -> Figures:
        metrics = self.metrics()
        return {
            "detect": metrics["outlast_attempt_start_time_seconds"] - fault_time,
            **{
                phase: metrics[f"outlast_attempt_phase_seconds/{phase}"]
                for phase in ("form", "load", "first_step")
            },
        }

    def stop(self) -> None:
        """Two Ctrl-Cs: the run stops at once, and removes its logs and shared memory."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(signal.SIGINT)
            time.sleep(0.2)
            self._process.send_signal(signal.SIGINT)
        self._process.wait(60)


@contextlib.contextmanager
def outlast_run(size: str) -> Iterator[OutlastRun]:
    with scratch() as folder:
        run = OutlastRun(folder, SIZES[size])
        try:
            yield run
        finally:
            run.stop()
