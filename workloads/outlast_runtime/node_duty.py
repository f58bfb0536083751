"""What a node does for its supervisor: takes its self-test, runs attempts and moves snapshots."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from outlast_api.launch import NodeSettings
from outlast_core.attempt import Attempt
from outlast_core.data.mirror import Mirror
from outlast_core.output.log import CheckpointId
from outlast_runtime import messages
from outlast_runtime.log_records import fields, origin
from outlast_runtime.node_workers import NodeWorkers
from outlast_runtime.shelf import Shelf
from outlast_runtime.transfers import Transfers

_SELF_TEST_SECONDS = 120.0

log = logging.getLogger("outlast")


class NodeDuty:
    def __init__(
        self,
        settings: NodeSettings,
        tasks: asyncio.TaskGroup,
        send: Callable[[messages.Message], None],
        test_link: Callable[[], Awaitable[str | None]],
    ) -> None:
        self.shelf = Shelf(Path(settings.snapshot_folder))
        self.workers: NodeWorkers | None = None
        self.ready = False
        self._settings, self._tasks, self._send, self._test_link = settings, tasks, send, test_link
        self._transfers = Transfers(settings, self.shelf, self._transfer_moved)
        self._attempt: messages.Start | None = None
        self._exam: asyncio.Task[None] | None = None
        self._mirror: Mirror | None = None

    def take_up(self, welcome: messages.Welcome) -> None:
        """Begins on a run that is new to this node."""
        self.sweep()
        self.shelf.workers = welcome.workers
        self._mirror = Mirror(welcome.data, welcome.output)

    def sweep(self) -> None:
        self.shelf.sweep()
        if self._mirror:
            self._mirror.remove()

    async def start_workers(self, welcome: messages.Welcome) -> None:
        self.stop_workers()
        workers = NodeWorkers(self._settings, welcome, self._from_worker, self._workers_changed)
        await workers.start()
        self.workers = workers

    def stop_workers(self) -> None:
        self._withdraw("its Ray processes died")
        if self.workers:
            self.workers.stop()
        self.workers = None

    def stand_down(self) -> None:
        """For a node with no supervisor. It keeps its snapshots for the next."""
        self.obey(messages.Abort())
        self._transfers.call_off_upload()
        self._withdraw("it has lost its supervisor")

    def obey(self, message: messages.Message) -> None:
        match message:
            case messages.Keep():
                self.shelf.keep(message)
                self._transfers.call_off_upload(unless_in=message.shares)
                self._lend_slots()
            case messages.Copy():
                self._tasks.create_task(self._transfers.copy(message))
            case messages.Upload():
                self._tasks.create_task(self._transfers.upload(message))
            case messages.Examine():
                self.ready = False
                self._examine()
            case messages.Start() if self.workers and self.ready:
                self._begin(self.workers, message)
            case messages.Start():
                self._send(messages.Unready(why="its workers are not ready"))
            case messages.Abort() if self.workers:
                self._attempt = None
                self.workers.send_to_all(message)
            case messages.Wish() | messages.Profile() | messages.Rendezvous() if self.workers:
                self.workers.send_to_all(message)

    def _begin(self, workers: NodeWorkers, start: messages.Start) -> None:
        self._attempt = start = start.model_copy(update={"attempt": self._from_nearby(start)})
        origin.attempt = start.number
        self.shelf.open_attempt()
        ranks = range(start.first_rank, start.attempt.layout.world_size)
        for worker, rank in zip(workers.workers, ranks, strict=False):
            worker.send(messages.Fork(start=start, rank=rank, address=self._settings.address))
        self._lend_slots()

    def _from_nearby(self, start: messages.Start) -> Attempt:
        """The attempt, reading from this node whatever it has."""
        job, held = start.attempt.job, start.attempt.snapshot
        if start.start and held:
            own = partial(self.shelf.find, start.start)
            files = [str(own(rank) or uri) for rank, uri in enumerate(held.files)]
            held = held.model_copy(update={"files": files})
        if self._mirror:
            job = job.model_copy(update={"data": self._mirror.data})
        nearby = {"job": job, "snapshot": held, "scratch": self.shelf.scratch}
        return start.attempt.model_copy(update=nearby)

    def _lend_slots(self) -> None:
        if (start := self._attempt) and self.workers:
            at_work = self.workers.workers[: start.attempt.layout.world_size - start.first_rank]
            for number, worker in enumerate(at_work):
                if path := self.shelf.lend(number):
                    worker.send(messages.Slot(path=path))

    def _from_worker(self, message: messages.Message) -> None:
        start = self._attempt
        if isinstance(message, messages.Stack):
            rank = message.rank
            log.warning("the stack of rank %d:\n%s", rank, message.text, extra=fields(rank=rank))
        if isinstance(message, messages.FromRank):
            # The slot of an attempt that is over may already be lent again.
            if not (start and self.workers and message.attempt == start.number):
                return
            if isinstance(message, messages.Snapshotted):
                piece = message.piece
                snapshot = CheckpointId(self.workers.welcome.epoch, start.number, piece.step)
                self.shelf.put(snapshot, piece.rank, piece.path)
                self.shelf.returned(piece.rank - start.first_rank, piece.file.size)
                self._lend_slots()
        self._send(message)

    def _transfer_moved(self, message: messages.Message | None) -> None:
        if message:
            self._send(message)
        self._lend_slots()

    def _workers_changed(self) -> None:
        self._withdraw("one of its workers died")
        self._examine()

    def _withdraw(self, why: str) -> None:
        if self.ready or (self._exam and self._exam.cancel()):
            self._send(messages.Unready(why=why))
        self.ready, self._attempt, self._exam = False, None, None

    def _examine(self) -> None:
        if self._exam:
            self._exam.cancel()
        if self.workers and self.workers.complete:
            self._exam = self._tasks.create_task(self._take_self_test(self.workers))

    async def _take_self_test(self, workers: NodeWorkers) -> None:
        try:
            async with asyncio.timeout(_SELF_TEST_SECONDS):
                problem = await workers.self_test() or await self._test_link()
        except TimeoutError:
            problem = f"its self-test did not end within {_SELF_TEST_SECONDS:.0f} s"
        self.ready = not problem
        log.info(problem or "the workers are ready")
        self._send(
            messages.Unfit(why=problem) if problem else messages.Ready(device=workers.device)
        )
