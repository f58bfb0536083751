"""How long one GPU takes to train again after its rank is killed in the middle of a step.

Ranks are forked from a server that has imported the engine, as in a job. Each loads the snapshot of
the one before from /dev/shm, and takes snapshots of its own. NCCL has one rank, so this shows
nothing of its start-up across nodes.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from snapshots_trial import Trial, replicated
from throughput_trial import make_job

from outlast_core.attempt import InMemory, Milestone, SnapshotPiece, StepResult, Wishes
from outlast_core.output.writer import manifest_of
from outlast_core.planning.resolved import ResolvedJob
from outlast_train.parallel.groups import join_world

_SAVES = (1, 4, 7)
_STEPS = 10


@dataclass(kw_only=True)
class Reporting(Trial):
    pipe: Connection
    steps: int = 0

    def reached(self, milestone: Milestone) -> None:
        self.pipe.send(time.monotonic())

    def wishes(self) -> Wishes:
        self.steps += 1
        return Wishes(save=self.steps in _SAVES)

    def step_done(self, result: StepResult) -> None:
        self.pipe.send(time.monotonic())

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        self.pipe.send(piece)


def rank(job: ResolvedJob, folder: Path, start: InMemory | None, pipe: Connection) -> None:
    device = join_world(dist.HashStore(), 0, 1, 0)
    pipe.send(time.monotonic())
    Reporting(job, folder, device=device, pipe=pipe).train(start)


def attempt(job: ResolvedJob, folder: Path, start: InMemory | None, forks: Any) -> InMemory:
    ours, theirs = forks.Pipe(duplex=False)
    process = forks.Process(target=rank, args=(job, folder, start, theirs))
    times, pieces = [time.monotonic()], []
    process.start()
    theirs.close()
    while len(times) < 4 + _STEPS:
        news = ours.recv()
        (pieces if isinstance(news, SnapshotPiece) else times).append(news)
    killed_at = time.monotonic()
    process.kill()
    process.join()
    join, form, load, *steps = np.diff(times)
    # The step after a save is the one that overlaps its copy.
    saving, usual = [steps[step] for step in _SAVES], [steps[step + 2] for step in _SAVES]
    figures = join, form, load, steps[0], np.median(usual), saving[0], np.mean(saving[1:])
    cells = [f"{seconds:.3f}" for seconds in (*figures, time.monotonic() - killed_at)]
    print("|", " | ".join(["Snapshot" if start else "Nothing", *cells]), "|", flush=True)
    manifest = manifest_of(pieces[-1:], replicated(job, 1))
    return InMemory(manifest=manifest, files=[str(pieces[-1].path)], token="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="of the 7B's width")
    parser.add_argument("--batch", type=int, default=32, help="rows in a step")
    parser.add_argument("--restarts", type=int, default=2)
    parser.set_defaults(length=4096, steps=10**6)
    options = parser.parse_args()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["outlast_train.engine.loop"])
    job = make_job("deepseek-llm-7b", 12_800, "bf16", options)
    print(
        f"{12 * job.model.parameters / 1e9:.1f} GB of state; times in seconds\n\n"
        "| From | CUDA and NCCL | Form | Load | First step | Usual step | With the first snapshot "
        "| With a later one | Kill |\n" + "|---" * 9 + "|"
    )
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        start = None
        for _ in range(1 + options.restarts):
            start = attempt(job, Path(folder), start, forks)


if __name__ == "__main__":
    main()
