"""Agents that speak the real protocol, and whose ranks do their work in no time."""

import asyncio
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
from scale_state import Tensors, tensors_by_stage

from outlast_core.attempt import SnapshotPiece, StepResult
from outlast_core.output.manifest import RankFile
from outlast_core.planning.devices import DEFAULT_GPU, known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.policy.health import PULSE_SECONDS, Pulse
from outlast_runtime import messages
from outlast_runtime.channel import Channel

GPUS = 8
_READY = messages.Ready(device=known_gpu(DEFAULT_GPU))


class Agent:
    def __init__(self, name: str, channel: Channel, fleet: Fleet) -> None:
        self.name, self.channel, self._fleet = name, channel, fleet
        self.welcomed = False
        self.start: messages.Start | None = None
        self.met = self.sealed = 0
        """The last attempts of which it has had the rendezvous, and a sealed snapshot."""

    async def obey(self) -> None:
        async for message in self.channel.messages():
            self._answer(message)
            self._fleet.news.set()
        raise RuntimeError(f"the supervisor has dropped {self.name}")

    async def pulse(self) -> None:
        for ticks in itertools.count():
            await asyncio.sleep(PULSE_SECONDS)
            pulse = Pulse(ticks=ticks, excused=False, waiting=False, busy_seconds=0, work=0)
            for rank in self.ranks:
                self.send(messages.Pulsed, rank, pulse=pulse)

    @property
    def ranks(self) -> range:
        if not self.start:
            return range(0)
        return range(self.start.first_rank, self.start.attempt.layout.world_size)[:GPUS]

    def send(self, kind: type[messages.FromRank], rank: int, **fields: object) -> None:
        assert self.start
        self.channel.send(kind(attempt=self.start.number, rank=rank, **fields))

    def _answer(self, message: messages.Message) -> None:
        send = self.channel.send
        match message:
            case messages.Welcome():
                own = {"machine": self.name, "server": f"{self.name}.invalid:8472"}
                send(messages.Hello(**own, shares=[], seals=[], history=[]))
                send(_READY)
                self.welcomed = True
            case messages.Examine():
                send(_READY)
            case messages.Abort():
                self.start = None
            case messages.Start():
                self.start = message
                if message.first_rank == 0:
                    self.send(messages.Rendezvous, 0, address="127.0.0.1", port=0)
            case messages.Rendezvous():
                self.met = message.attempt
            case messages.Keep():
                self.sealed = max([self.sealed, *(seal.snapshot.attempt for seal in message.seals)])
            case messages.Copy():
                send(messages.Copied(share=message.share, cost=0.1))
            case messages.Upload():
                send(messages.Uploaded(shares=message.shares, cost=0.1))


class Fleet:
    def __init__(self, http: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        self.agents: dict[Agent, list[asyncio.Task[None]]] = {}
        self.news = asyncio.Event()
        self._http, self._tasks = http, tasks

    async def add(self, name: str) -> None:
        socket = await self._http.ws_connect("/agent", params={"node": name}, max_msg_size=0)
        agent = Agent(name, Channel(socket), self)
        self.agents[agent] = [self._tasks.create_task(job()) for job in (agent.obey, agent.pulse)]
        await self._until(lambda: agent.welcomed)

    def kill(self, agent: Agent) -> None:
        agent.channel.close()
        for task in self.agents.pop(agent):
            task.cancel()

    async def team_of(self, attempt: int) -> list[Agent]:
        """Waits until every rank of the attempt knows where to meet the others."""

        def team() -> list[Agent]:
            return [agent for agent in self.agents if agent.start and agent.met == attempt]

        def complete() -> bool:
            met = team()
            return bool(met) and sum(len(agent.ranks) for agent in met) == layout_of(met).world_size

        await self._until(complete)
        return sorted(team(), key=lambda agent: agent.ranks.start)

    async def take_step(self, team: list[Agent]) -> None:
        """Forms, loads, trains and snapshots. Returns once the supervisor has sealed that."""
        start, layout = team[0].start, layout_of(team)
        assert start
        step = 1 + (start.start.step if start.start else 0)
        ranks = [(agent, rank) for agent in team for rank in agent.ranks]
        for milestone, (agent, rank) in itertools.product(("formed", "loaded"), ranks):
            agent.send(messages.Reached, rank, milestone=milestone)
        team[0].send(messages.Stepped, 0, result=_result(step))
        by_stage = tensors_by_stage(start.attempt.job.model, layout)
        for agent, rank in ranks:
            stage, within = divmod(rank, layout.dp * layout.tp)
            piece = _piece(step, rank, {} if within else by_stage[stage])
            agent.send(messages.Snapshotted, rank, piece=piece)
        await self._until(lambda: all(agent.sealed == start.number for agent in team))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.news.clear()
            await self.news.wait()


def layout_of(team: list[Agent]) -> Layout:
    assert team[0].start
    return team[0].start.attempt.layout


def _result(step: int) -> StepResult:
    return StepResult(
        step=step,
        loss=2.0,
        grad_norm=1.0,
        learning_rate=3e-4,
        step_tokens=1,
        total_tokens=step,
        time=time.time(),
        sample_digest=0,
    )


def _piece(step: int, rank: int, tensors: Tensors) -> SnapshotPiece:
    return SnapshotPiece(
        step=step,
        total_tokens=step,
        rank=rank,
        path=Path(f"slot-{rank % GPUS}-0"),
        file=RankFile(size=2**30, checksum=f"{rank:016x}"),
        tensors=tensors,
        last=False,
    )
