"""Connects the coordinator to the agents and the store: messages in, actions out."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.quantities import parse_seconds
from outlast_api.report import ClusterView
from outlast_core import storage
from outlast_core.output.entries import ProfileRequest
from outlast_core.output.experience import write_experience
from outlast_core.output.log import SupersededError
from outlast_core.output.writer import RunWriter
from outlast_core.planning.planner import plan_job
from outlast_core.policy import actions as act
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.job_state import JobState
from outlast_core.policy.past import Past
from outlast_core.policy.running import Failure, Running
from outlast_core.policy.spikes import Step
from outlast_observability.trackers.job_trackers import JobTrackers
from outlast_runtime import messages
from outlast_runtime.agent_links import AgentLinks, Link
from outlast_runtime.channel import Channel
from outlast_runtime.progress import Progress
from outlast_runtime.retrying import until_stored
from outlast_runtime.totals import Totals

_TICK_SECONDS = 0.1
_LOCAL_FLUSH_SECONDS = 1.0
_REMOTE_FLUSH_SECONDS = 5.0
# Causes whose message does not depend on the rank that met them.
_JOB_WIDE = ("input", "damaged", "store", "notFinite", "corrupt")
_UNIX_OFFSET = time.time() - time.monotonic()

log = logging.getLogger("outlast")


def _now() -> float:
    """Unix time that never jumps."""
    return time.monotonic() + _UNIX_OFFSET


class TrainingRun:
    def __init__(
        self, spec: JobSpec, writer: RunWriter, past: Past, progress: Progress, token: str
    ) -> None:
        self._writer, self._progress = writer, progress
        self._agents = AgentLinks(writer, spec.nodes.workers, token)
        self._trackers = JobTrackers(spec, writer.log, progress.sources, progress.announce)
        self._log_work: asyncio.Queue[act.LogAction] = asyncio.Queue()
        self._news = asyncio.Event()
        self._observed = False
        self._profiles: list[ProfileRequest] = []
        local = storage.is_local(writer.log.output)
        self._flush_seconds = _LOCAL_FLUSH_SECONDS if local else _REMOTE_FLUSH_SECONDS
        self.known_lost: frozenset[str] = frozenset()
        resolved, output = writer.log.job, writer.log.output
        self.totals = Totals(past.experience, partial(write_experience, output, past.epoch))
        self.job = JobState(
            steps=resolved.training.steps,
            count=spec.nodes.count,
            minimum=spec.nodes.min,
            workers=spec.nodes.workers,
            max_interval=parse_seconds(spec.checkpoint.max_interval),
            plan=partial(plan_job, spec, resolved.for_planning(writer.log.saved_step + 1)),
            past=past,
            now=_now(),
        )
        self.job.keeper.kept_steps = writer.kept_steps
        answer = spec.recovery.on_loss_spike
        self.coordinator = Coordinator(
            self.job, answer != "alert", skip=answer == "rollBack", backoff_limit=spec.backoff_limit
        )

    async def run(self) -> None:
        """Returns once the job has ended."""
        async with asyncio.TaskGroup() as tasks:
            duties = [tasks.create_task(duty()) for duty in (self._write_log, self._flush_history)]
            while not self.coordinator.ended:
                # One decision for all the messages that have come together.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), _TICK_SECONDS)
                self._news.clear()
                self._act()
            for duty in duties:
                duty.cancel()

    async def wind_up(self) -> None:
        """Stores the rest of the history, and lets the trackers take it."""
        await self._try_to_flush(last=True)
        phase, reason, _ = self.coordinator.state
        if reason == "Superseded":
            self._trackers.abandon()
        else:
            await self._trackers.end(phase)

    def observe(self, view: ClusterView) -> None:
        roster = self.job.roster
        roster.count, roster.minimum = view.count, view.min
        roster.topology.learn(view.places)
        if not self._observed:
            self._observed = True
            roster.records.quarantined |= {each.machine: each for each in view.quarantined}
        self.known_lost = frozenset(view.lost)
        for name in view.lost:
            self._lose(name, "Kubernetes reports it lost")

    async def serve_agent(self, name: str, channel: Channel) -> None:
        link = None
        try:
            async for message in channel.messages():
                if isinstance(message, messages.Hello):
                    self._lose(name, "it connected anew")
                    link = self._agents.links[name] = Link(channel, message.server)
                    self._admit(name, message)
                elif link and self._agents.links.get(name) is not link:
                    break
                elif link:
                    self._receive(name, message)
        finally:
            channel.close()
            if link and self._agents.links.get(name) is link:
                self._lose(name, "its connection closed")

    def _lose(self, name: str, why: str) -> None:
        if name in self.job.roster.nodes:
            self._act(partial(self.coordinator.node_lost, name, why))

    def _admit(self, name: str, hello: messages.Hello) -> None:
        keeper = self.job.keeper
        self.coordinator.set_time(_now())
        self.coordinator.node_connected(name, hello.machine)
        for seal in hello.seals:
            shares = math.ceil(seal.manifest.layout.world_size / self.job.workers)
            if keeper.adopt(seal.snapshot, seal.manifest, shares, self.job.now):
                self.job.attempt = max(self.job.attempt, seal.snapshot.attempt)
                for rows in hello.history:
                    self._writer.history.adopt(rows.segment, rows.lines)
        for share in hello.shares:
            keeper.snapshots.add_holder(share, name)

    def _receive(self, name: str, message: messages.Message) -> None:
        coordinator, keeper = self.coordinator, self.job.keeper
        coordinator.set_time(_now())
        coordinator.silences.heard(name)
        match message:
            case messages.Ready():
                coordinator.node_ready(name, message.device)
            case messages.Probed():
                self.job.roster.nodes[name].transport = message.transport
            case messages.Unfit():
                coordinator.node_unfit(name, message.why)
            case messages.Unready():
                coordinator.node_unready(name, message.why)
            case messages.Leaving():
                coordinator.node_leaving(name)
            case messages.Copied():
                keeper.copied(name, message.share, message.cost)
            case messages.CopyFailed():
                keeper.copy_failed(name, message.share, message.why, message.lasting, self.job.now)
            case messages.Uploaded():
                for share in message.shares:
                    keeper.uploaded(share, message.cost)
            case messages.UploadDelayed():
                self._store_delayed(message.why)
            case messages.Missing():
                keeper.discard([message.snapshot])
            case messages.Stack():
                self._progress.stack_recorded(f"rank {message.rank} on {name}", message.text)
            case messages.FromRank() if running := coordinator.current(message.attempt):
                self._receive_from_rank(name, running, message)
        if coordinator.ended:
            self._act()
        elif not isinstance(message, messages.Heartbeat | messages.Pulsed | messages.Reached):
            self._news.set()

    def _receive_from_rank(self, name: str, running: Running, message: messages.FromRank) -> None:
        coordinator, launch = self.coordinator, running.launch
        match message:
            case messages.Rendezvous():
                self._agents.send(launch.nodes, message)
            case messages.Reached():
                running.reached(message.milestone, self.job.now)
            case messages.Pulsed():
                coordinator.pulsed(running, message.rank, message.pulse)
            case messages.Stepped(result=result):
                self._progress.step_done(result, launch.attempt)
                speed = self._progress.meter.tokens_per_second
                more = {"run/nodes": len(launch.nodes), "run/tokens_per_second": speed}
                self._trackers.step_done(result, launch.attempt, more)
                self._writer.history.add(result, launch.attempt, len(launch.nodes), launch.layout)
                while self._profiles:
                    self._agents.send(launch.nodes, messages.Profile(request=self._profiles.pop(0)))
                coordinator.step_done(running, Step(result.step, result.loss, result.grad_norm))
            case messages.Snapshotted():
                coordinator.piece_ready(running, message.piece)
            case messages.Exported():
                coordinator.rank_exported(running, message.rank)
            case messages.RankFailed(cause=cause):
                where = "" if cause in _JOB_WIDE else f"rank {message.rank} on {name}: "
                culprit = running.culprit_among(message.suspects)
                failure = Failure(cause, where + message.message, name, culprit, message.step)
                coordinator.triage.rank_failed(running, failure)

    def _act(self, event: Callable[[], None] | None = None) -> None:
        self.coordinator.set_time(_now())
        if event:
            event()
        for action in self.coordinator.decide():
            if isinstance(action, act.Announce):
                self._progress.announce(**vars(action))
            elif isinstance(action, act.LogAction):
                self._log_work.put_nowait(action)
            else:
                self._agents.carry_out(action)
        for name in self._agents.links.keys() - self.job.roster.nodes.keys():
            self._agents.links.pop(name).channel.close()

    async def _write_log(self) -> None:
        """Writes the log's entries, one at a time and in order, and in between reads others'."""
        try:
            while True:
                try:
                    work = await asyncio.wait_for(self._log_work.get(), self._flush_seconds)
                except TimeoutError:
                    await self._read_notes()
                else:
                    await self._write(work)
                self._take_requests()
        except SupersededError as error:
            self._act(partial(self.coordinator.superseded, str(error)))

    async def _read_notes(self) -> None:
        # Whatever is wrong with the log shows at the next commit.
        with contextlib.suppress(storage.StoreUnavailableError, InputError):
            await asyncio.to_thread(self._writer.log.catch_up, claimed=True)
        self.job.keeper.saves.stored = sorted(self._writer.log.checkpoints)

    def _take_requests(self) -> None:
        requests, self._writer.log.requests = self._writer.log.requests, []
        for request in requests:
            if isinstance(request, ProfileRequest):
                self._profiles.append(request)
            else:
                self.job.keeper.save_soon(request.step)

    async def _write(self, work: act.LogAction) -> None:
        writer, coordinator = self._writer, self.coordinator
        store = partial(until_stored, on_delay=self._store_delayed)
        match work:
            case act.CommitCheckpoint(checkpoint, manifest, damaged):
                seconds = _now() - self.job.keeper.saves.committing[checkpoint].begun_at
                await store(partial(writer.commit, checkpoint, manifest, damaged, seconds))
                self._act(partial(coordinator.committed, checkpoint, writer.log.checkpoints))
            case act.RecordRollback(entry):
                await store(partial(writer.log.append, entry))
                self._act(partial(coordinator.rolled_back, entry, writer.log.checkpoints))
            case act.FinishRun():
                await store(writer.finish)
                self._act(coordinator.finished)
                return
        self._progress.checkpoints_changed(writer.log.checkpoints)

    def _store_delayed(self, why: Exception | str) -> None:
        saves = self.job.keeper.saves
        if saves.under_way:
            saves.delayed(str(why))
        else:
            self._progress.store_delayed(why)

    async def _flush_history(self) -> None:
        while True:
            await asyncio.sleep(self._flush_seconds)
            await self._try_to_flush()

    async def _try_to_flush(self, last: bool = False) -> None:
        try:
            await asyncio.to_thread(self._writer.history.flush)
            await self.totals.flush(last)
        except (storage.StoreUnavailableError, FileNotFoundError) as error:
            self._store_delayed(error)
