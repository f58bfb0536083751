"""The supervisor's share of a recovery, with simulated agents on loopback."""

import asyncio
import contextlib
import gc
import json
import os
import random
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

import aiohttp
import psutil
from scale_agents import GPUS, Fleet, layout_of
from scale_state import parameters_of

from outlast_api.launch import HeadSettings
from outlast_api.model_spec import ModelSpec

_PRESET: Final = "deepseek-llm-67b"
_STEADY_SECONDS = 2.0
_PATIENCE_SECONDS = 900.0


class Recovery(NamedTuple):
    """Seconds from the loss of a node."""

    until_met: float
    until_sealed: float
    cpu: float
    """The supervisor's, until the seal."""


class Findings(NamedTuple):
    joining_cpu: float
    steady_cores: float
    recoveries: list[Recovery]


def time_recoveries(nodes: int, shards: int, losses: int, folder: Path) -> Findings:
    settings = _settings(nodes, folder / "output")
    # Either would hold up every agent's heartbeats later.
    parameters_of(ModelSpec(preset=_PRESET).architecture())
    gc.freeze()
    with _head(settings, shards, folder / "head.log") as head:
        return asyncio.run(_lose_nodes(settings, head, nodes, losses))


def _settings(nodes: int, output: Path) -> HeadSettings:
    spec = {
        "model": {"preset": _PRESET},
        "data": {"sequenceLength": 4096, "sources": [{"uri": "s3://corpus/web"}]},
        "training": {"tokens": "2T", "precision": "bf16"},
        "nodes": {"count": nodes, "min": nodes // 2, "gpusPerNode": GPUS},
        "output": str(output),
    }
    job = {"apiVersion": "training.outlast.dev/v1alpha1", "kind": "PretrainJob", "spec": spec}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return HeadSettings(
        token=secrets.token_hex(),
        address="127.0.0.1",
        job=json.dumps(job | {"metadata": {"name": "scale"}}),
        control_port=port,
        metrics_port=0,
    )


@contextlib.contextmanager
def _head(settings: HeadSettings, shards: int, log: Path) -> Iterator[psutil.Process]:
    command = [sys.executable, str(Path(__file__).with_name("scale_head.py")), str(shards)]
    environment = os.environ | settings.to_environment()
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            yield psutil.Process(process.pid)
        except Exception as error:
            error.add_note(f"The supervisor's log ends:\n{log.read_text()[-4000:]}")
            raise
        finally:
            process.kill()


async def _lose_nodes(
    settings: HeadSettings, head: psutil.Process, nodes: int, losses: int
) -> Findings:
    def cpu() -> float:
        return float(sum(head.cpu_times()[:2]))

    http = aiohttp.ClientSession(
        f"http://{settings.address}:{settings.control_port}",
        headers={"Authorization": f"Bearer {settings.token}"},
        connector=aiohttp.TCPConnector(limit=0),
    )
    async with asyncio.timeout(_PATIENCE_SECONDS), http, asyncio.TaskGroup() as tasks:
        fleet, recoveries, chance = Fleet(http, tasks), [], random.Random(0)
        await _add_first(fleet, head)
        cpu_before = cpu()
        for number in range(1, nodes):
            await fleet.add(f"node-{number}")
        joining_cpu = cpu() - cpu_before
        await fleet.take_step(team := await fleet.team_of(attempt=1))
        for attempt in range(2, 2 + losses):
            # Time for the copies, without which the snapshot would be lost with the node.
            cpu_before = cpu()
            await asyncio.sleep(_STEADY_SECONDS)
            steady_cores = (cpu() - cpu_before) / _STEADY_SECONDS
            began, cpu_before = time.perf_counter(), cpu()
            fleet.kill(chance.choice(team))
            team = await fleet.team_of(attempt)
            until_met = time.perf_counter() - began
            if not (team[0].start and team[0].start.attempt.snapshot):
                raise RuntimeError(f"attempt {attempt} did not start from a snapshot")
            await fleet.take_step(team)
            recoveries.append(Recovery(until_met, time.perf_counter() - began, cpu() - cpu_before))
            print(f"  {layout_of(team)}: {recoveries[-1]}", file=sys.stderr, flush=True)
        for agent in list(fleet.agents):
            fleet.kill(agent)
    return Findings(joining_cpu, steady_cores, recoveries)


async def _add_first(fleet: Fleet, head: psutil.Process) -> None:
    while head.status() != psutil.STATUS_ZOMBIE:
        with contextlib.suppress(aiohttp.ClientError):
            return await fleet.add("node-0")
        await asyncio.sleep(0.25)
    raise RuntimeError("the supervisor has exited")
