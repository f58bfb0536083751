"""Connects the coordinator to the agents and the store: messages in, actions out."""

import asyncio
import time
from collections.abc import Callable
from functools import cache, partial

from outlast_api.job import PretrainSpec
from outlast_api.report import ENDED, ClusterView
from outlast_core import storage
from outlast_core.attempt import Attempt, Wishes
from outlast_core.output.log import SupersededError
from outlast_core.output.writer import RunWriter
from outlast_core.planning.planner import plan_layout
from outlast_core.policy import actions as act
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.roster import Roster
from outlast_runtime import messages
from outlast_runtime.channel import Channel
from outlast_runtime.progress import Progress
from outlast_runtime.retrying import until_stored

_TICK_SECONDS = 0.1
_LOCAL_FLUSH_SECONDS = 1.0
_REMOTE_FLUSH_SECONDS = 5.0


class TrainingRun:
    def __init__(
        self, spec: PretrainSpec, writer: RunWriter, progress: Progress, interval: float
    ) -> None:
        self._writer = writer
        self._progress = progress
        self._output = spec.output
        self._workers = spec.nodes.workers
        self._agents: dict[str, Channel] = {}
        self._store_work: asyncio.Queue[act.CommitCheckpoint | act.FinishRun] = asyncio.Queue()
        self.known_lost: frozenset[str] = frozenset()
        log, job = writer.log, writer.log.job
        self.coordinator = Coordinator(
            steps=job.training.steps,
            interval=interval,
            epoch=log.epoch,
            last_attempt=writer.last_attempt,
            roster=Roster(spec.nodes.count, spec.nodes.min),
            checkpoints=log.checkpoints,
            plan=cache(partial(plan_layout, spec, job.model, job.training.global_batch_size)),
        )

    async def run(self) -> None:
        """Returns once the job has ended and its history is stored."""
        async with asyncio.TaskGroup() as tasks:
            duties = [tasks.create_task(duty()) for duty in (self._store, self._flush_history)]
            before = time.monotonic()
            while self.coordinator.phase not in ENDED:
                await asyncio.sleep(_TICK_SECONDS)
                now = time.monotonic()
                self.coordinator.time_passed(now - before)
                before = now
                self._act()
            for duty in duties:
                duty.cancel()
        await self._try_to_flush()

    def observe(self, view: ClusterView) -> None:
        roster = self.coordinator.roster
        roster.count, roster.minimum = view.count, view.min
        self.known_lost = frozenset(view.lost)
        for name in view.lost:
            self.coordinator.node_lost(name, "Kubernetes reports it lost")
        self._act()

    async def serve_agent(self, name: str, channel: Channel) -> None:
        self.coordinator.node_lost(name, "it connected anew")
        self._act()
        self._agents[name] = channel
        self.coordinator.node_connected(name)
        try:
            async for message in channel.messages():
                if self._agents.get(name) is not channel:
                    break
                self._receive(name, message)
                self._act()
        finally:
            if self._agents.get(name) is channel:
                self.coordinator.node_lost(name, "its connection closed")
                self._act()

    def _receive(self, name: str, message: messages.Message) -> None:
        coordinator, now = self.coordinator, time.monotonic()
        coordinator.node_heard(name)
        match message:
            case messages.Ready():
                coordinator.node_ready(name, message.device, now)
            case messages.Unready():
                coordinator.node_unready(name, message.why)
            case messages.Leaving():
                coordinator.node_leaving(name)
            case messages.Rendezvous() if running := coordinator.current(message.attempt):
                self._send(running.launch.nodes, message)
            case messages.Stepped() if running := coordinator.current(message.attempt):
                launch, result = running.launch, message.result
                self._writer.history.add(result, launch.attempt, len(launch.nodes), launch.layout)
                self._progress.step_done(result, launch.attempt)
                coordinator.step_done(launch.attempt, result.step, now)
            case messages.Snapshotted():
                coordinator.piece_ready(message.attempt, message.piece, now)
            case messages.Uploaded():
                coordinator.uploaded(name, message.checkpoint)
            case messages.UploadDelayed():
                self._progress.store_delayed(message.why)
            case messages.Exported():
                coordinator.rank_exported(message.attempt, message.rank)
            case messages.RankFailed():
                ours = message.cause in ("input", "damaged", "store")
                where = "" if ours else f"rank {message.rank} on {name}: "
                coordinator.rank_failed(
                    message.attempt, message.cause, where + message.message, now
                )

    def _act(self) -> None:
        for action in self.coordinator.decide(time.monotonic()):
            match action:
                case act.Launch():
                    self._launch(action)
                case act.AskToSave():
                    wishes = Wishes(save=True, stop=action.stop)
                    self._send((action.node,), messages.Wish(wishes=wishes))
                case act.Abort():
                    self._send(action.nodes, messages.Abort())
                case act.Upload(checkpoint=checkpoint):
                    upload = messages.Upload(
                        checkpoint=checkpoint, uri=checkpoint.uri(self._output)
                    )
                    self._send(action.nodes, upload)
                case act.Release():
                    self._send((action.node,), messages.Release())
                case act.Announce():
                    self._progress.announce(action.reason, action.message, action.warning)
                case act.CommitCheckpoint() | act.FinishRun():
                    self._store_work.put_nowait(action)
        for name in self._agents.keys() - self.coordinator.roster.nodes.keys():
            self._agents.pop(name).close()

    def _launch(self, launch: act.Launch) -> None:
        attempt = Attempt(
            job=self._writer.log.job,
            output=self._output,
            layout=launch.layout,
            checkpoint=launch.checkpoint.uri(self._output) if launch.checkpoint else None,
        )
        start = partial(messages.Start, number=launch.attempt, task=launch.task, attempt=attempt)
        for index, name in enumerate(launch.nodes):
            self._send((name,), start(first_rank=index * self._workers))

    def _send(self, nodes: tuple[str, ...], message: messages.Message) -> None:
        for name in nodes:
            if channel := self._agents.get(name):
                channel.send(message)

    async def _store(self) -> None:
        """Writes the log's entries, one at a time and in order."""
        try:
            while True:
                work = await self._store_work.get()
                if isinstance(work, act.FinishRun):
                    await self._until_stored(self._writer.finish)
                    self.coordinator.finished()
                else:
                    await self._commit(work)
                self._act()
        except SupersededError as error:
            self.coordinator.fail("Superseded", str(error))

    async def _commit(self, work: act.CommitCheckpoint) -> None:
        writer = self._writer
        await self._until_stored(
            partial(writer.commit, work.checkpoint, work.manifest, work.damaged)
        )
        self.coordinator.committed(work.checkpoint, writer.log.checkpoints)
        self._progress.checkpoint_stored(work.checkpoint.step, time.time())

    async def _until_stored(self, call: Callable[[], None]) -> None:
        await until_stored(call, self._progress.store_delayed)

    async def _flush_history(self) -> None:
        local = storage.is_local(self._output)
        while True:
            await asyncio.sleep(_LOCAL_FLUSH_SECONDS if local else _REMOTE_FLUSH_SECONDS)
            await self._try_to_flush()

    async def _try_to_flush(self) -> None:
        try:
            await asyncio.to_thread(self._writer.history.flush)
        except (storage.StoreUnavailableError, FileNotFoundError) as error:
            self._progress.store_delayed(error)
            self.coordinator.saves.store_down = True
        else:
            self.coordinator.saves.store_down = False
