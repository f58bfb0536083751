"""A job's head: prepares the output, runs Ray's head and the training run, and reports."""

import asyncio
import contextlib
import json
import logging
import os
import time
import uuid
from functools import partial

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.launch import HeadSettings
from outlast_api.redaction import without_secrets
from outlast_api.report import ClusterView, Phase, Report
from outlast_api.validation import parse_job
from outlast_core.output.checks import is_complete
from outlast_core.output.edits import record_edit
from outlast_core.output.log import RunLog, SupersededError
from outlast_core.output.logs import HEAD
from outlast_core.output.writer import RunWriter
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.past import read_past
from outlast_observability.metrics import Readings
from outlast_runtime import messages, processes
from outlast_runtime.channel import Channel
from outlast_runtime.head_server import serving
from outlast_runtime.http_service import host_and_port
from outlast_runtime.log_capture import LogCapture
from outlast_runtime.log_records import fields
from outlast_runtime.preparation import prepare_output, unusable
from outlast_runtime.progress import Progress
from outlast_runtime.ray_launch import RayProcess, RaySettings, new_folder
from outlast_runtime.readings import readings_of
from outlast_runtime.reporting import report_of
from outlast_runtime.retrying import until_stored
from outlast_runtime.training_run import TrainingRun

# A new job's store that does not answer is more likely misspelt than down.
_NEW_STORE_PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.1

log = logging.getLogger("outlast")


class Supervisor:
    def __init__(self, settings: HeadSettings, logs: LogCapture) -> None:
        self.settings, self._logs = settings, logs
        self._session = uuid.uuid4().hex
        self._progress = Progress()
        self._state: tuple[Phase, str, str] = ("Pending", "PreparingData", "")
        self._run: TrainingRun | None = None
        self._welcome: bytes | None = None
        self._edit: str | None = None
        self._job: asyncio.Task[None] | None = None
        self._terminated = asyncio.Event()

    async def serve(self) -> None:
        self._job = asyncio.create_task(self._run_job())
        async with serving(self):
            with contextlib.suppress(asyncio.CancelledError):
                await self._job
            if not self._run:
                self._say_last_word()
            await self._terminated.wait()

    def terminate(self) -> None:
        self._terminated.set()
        self._suspend()

    def report(self, view: ClusterView) -> Report:
        if view.suspend:
            self._suspend()
        if self._run:
            self._run.observe(view)
        report = report_of(self._session, self._current_state(), self._progress, self._policy)
        return without_secrets(report)

    def readings(self) -> list[Readings]:
        return readings_of(self._current_state(), self._progress, self._run)

    def admits(self, node: str) -> bool:
        return bool(self._welcome and self._run and node not in self._run.known_lost)

    async def serve_agent(self, node: str, channel: Channel) -> None:
        assert self._welcome
        assert self._run
        channel.send_encoded(self._welcome)
        await self._run.serve_agent(node, channel)

    def _current_state(self) -> tuple[Phase, str, str]:
        return self._run.coordinator.state if self._run else self._state

    def _say_last_word(self) -> None:
        phase, reason, message = self._current_state()
        verdict = self._run.job.verdict if self._run else None
        suspect = verdict.suspect if verdict else ""
        log.info(message, extra=fields(phase=phase, reason=reason, suspect=suspect or None))

    @property
    def _policy(self) -> Coordinator | None:
        return self._run.coordinator if self._run else None

    def _suspend(self) -> None:
        if self._run:
            self._run.coordinator.stop()
        elif self._job and self._job.cancel():
            self._state = ("Suspended", "Stopped", "no step was taken")

    async def _run_job(self) -> None:
        try:
            spec = parse_job(json.loads(self.settings.job)).spec
            run_log = await self._prepare(spec)
            self._progress.prepared(run_log.job)
            self._progress.checkpoints_changed(run_log.checkpoints)
            if await until_stored(partial(is_complete, run_log), self._progress.store_delayed):
                self._state = ("Succeeded", "Finished", "the output is already complete")
                return
            claim = partial(RunWriter, run_log, spec.checkpoint.keep, spec.checkpoint.keep_every)
            writer = await until_stored(claim, self._progress.store_delayed)
            self._logs.store_in(run_log.output)
            if self._edit:
                self._progress.announce("TrainingEdited", self._edit)
            read = partial(read_past, writer, self.settings.nodes_since)
            past = await until_stored(read, self._progress.store_delayed)
        except (InputError, SupersededError) as error:
            reason = "InvalidInput" if isinstance(error, InputError) else "Superseded"
            self._state = ("Failed", reason, str(error))
            return
        self._run = TrainingRun(spec, writer, past, self._progress, self.settings.token)
        async with asyncio.TaskGroup() as tasks:
            ray_head = tasks.create_task(self._keep_ray_head(spec, run_log))
            await self._run.run()
            # First, since the head may be killed while it waits for the store or a tracker.
            self._say_last_word()
            await self._run.wind_up()
            ray_head.cancel()

    async def _prepare(self, spec: JobSpec) -> RunLog:
        first_delay, parent = 0.0, self.settings.parent_output

        def progress(message: str) -> None:
            if self._state[0] == "Suspended":
                # Ends the thread that tokenises.
                raise asyncio.CancelledError
            self._state = ("Pending", "PreparingData", message)

        def delayed(error: Exception) -> None:
            nonlocal first_delay
            first_delay = first_delay or time.monotonic()
            patient = time.monotonic() - first_delay < _NEW_STORE_PATIENCE_SECONDS
            if not (patient or self.settings.checkpoint_seen):
                raise unusable(spec, error, parent)
            progress(f"waiting for {error}")

        seen, edited_at = self.settings.checkpoint_seen, self.settings.edited_at_step
        prepare = partial(prepare_output, spec, progress, seen, parent, edited_at)
        run_log = await until_stored(prepare, delayed)
        record = partial(record_edit, run_log, spec)
        self._edit = await until_stored(record, self._progress.store_delayed)
        return run_log

    async def _keep_ray_head(self, spec: JobSpec, run_log: RunLog) -> None:
        settings = self.settings
        address, folder = host_and_port(settings.address, settings.ray_port), new_folder()
        ray = RayProcess(
            RaySettings(
                token=settings.token, address=settings.address, folder=folder, gcs_address=address
            )
        )
        try:
            while ray.alive:
                if not self._welcome and (folder / "ready").exists():
                    self._open_to_agents(spec, run_log, address)
                await asyncio.sleep(_POLL_SECONDS)
            # Whoever started this head starts another, and the agents join that one's Ray.
            raise RuntimeError("Ray's head died")
        finally:
            self._welcome = None
            ray.stop()

    def _open_to_agents(self, spec: JobSpec, run_log: RunLog, ray_address: str) -> None:
        welcome = messages.Welcome(
            session=self._session,
            run=f"{run_log.output} {run_log.created_at} {spec.nodes.workers} {len(run_log.cuts)}",
            epoch=run_log.epoch,
            output=run_log.output,
            data=run_log.job.data,
            ray_address=ray_address,
            workers=spec.nodes.workers,
            use_gpu=spec.nodes.gpus_per_node > 0,
        )
        # Once for all agents, since it lists every shard.
        self._welcome = messages.encode(welcome)


if __name__ == "__main__":
    own = HeadSettings.from_environment(os.environ)
    supervisor = Supervisor(own, LogCapture(HEAD, job=own.job_name))
    processes.run_service(supervisor.serve, on_termination=supervisor.terminate)
