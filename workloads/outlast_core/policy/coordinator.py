"""Decides what a job does next, from events and time alone.

The supervisor sets the time, calls a method for each event, and then `decide`, whose actions it
carries out. Nothing here reads a clock or does I/O, so tests and simulations run the real policy.
"""

import math
from collections.abc import Iterable

from outlast_api.report import ENDED, Phase
from outlast_core.attempt import SnapshotPiece
from outlast_core.output.log import CheckpointId, Rollback
from outlast_core.planning.devices import Device
from outlast_core.planning.planner import NothingFitsError
from outlast_core.policy import actions as act
from outlast_core.policy.failures import FailureBudget
from outlast_core.policy.health import Pulse, Watch
from outlast_core.policy.job_state import JobState
from outlast_core.policy.roster import GATHER_SECONDS, Node
from outlast_core.policy.running import Failure, Running
from outlast_core.policy.silence import LONGEST_TICK_SECONDS, Silences
from outlast_core.policy.spikes import Step
from outlast_core.policy.staffing import Team
from outlast_core.policy.triage import Triage

FREE_NODES_SECONDS = 600.0
# How long a node that holds the missing part of a snapshot gets to come back.
_RETURN_SECONDS = 2.0


class Coordinator:
    def __init__(
        self,
        job: JobState,
        roll_back: bool = True,
        skip: bool = True,
        backoff_limit: int | None = None,
    ) -> None:
        self.job = job
        self.silences = Silences()
        self.triage = Triage(job, self.silences, FailureBudget(backoff_limit), roll_back, skip)
        self.nodes_unneeded = False
        self._nodes_needed: int | None = None
        self._stopping = self._finishing = self._fell_silent = False
        self._waiting_since = math.inf
        self._skipped = job.past.all_skipped

    @property
    def state(self) -> tuple[Phase, str, str]:
        outbox = self.job.outbox
        return outbox.phase, outbox.reason, outbox.message

    @property
    def ended(self) -> bool:
        return self.job.outbox.phase in ENDED

    @property
    def nodes_needed(self) -> int | None:
        return self._nodes_needed if self.job.outbox.reason == "WaitingForNodes" else None

    @property
    def seconds_left(self) -> float | None:
        halted = self.ended or self.job.verdict or self._waiting_since < math.inf
        return None if halted else self.job.pace.seconds_until(self.job.steps)

    def set_time(self, now: float) -> None:
        job = self.job
        seconds, job.now = now - job.now, now
        self.silences.pass_time(seconds)
        if job.running:
            job.running.watch.pass_time(min(seconds, LONGEST_TICK_SECONDS))
            job.experience.node_seconds += seconds * len(job.running.launch.nodes)

    def current(self, attempt: int) -> Running | None:
        """None for an attempt that is over, whose late messages mean nothing."""
        return self.job.running if self.job.attempt == attempt else None

    def node_connected(self, name: str, machine: str) -> None:
        self.job.roster.nodes[name] = Node(machine)
        self.job.roster.last_change = self.job.now
        self.silences.heard(name)

    def node_ready(self, name: str, device: Device) -> None:
        self.job.roster.ready(name, device, self.job.now)
        self.triage.budget.note_fit_node()

    def node_unfit(self, name: str, why: str) -> None:
        job, node = self.job, self.job.roster.nodes[name]
        node.awaited = False
        job.outbox.warn("SelfTestFailed", f"{name}: {why}")
        job.roster.records.quarantine(node.machine, why, job.now)
        if self.triage.budget.exhausted_by_unfit_node(job.now) and not self.ended:
            job.fail("SelfTestFailed", f"no node passes its self-test; last, {name}: {why}")

    def node_leaving(self, name: str) -> None:
        self.job.roster.nodes[name].leaving = True

    def node_unready(self, name: str, why: str) -> None:
        """The node's workers are gone, but its agent and its snapshots are not."""
        node = self.job.roster.nodes[name]
        was_ready, node.device, node.awaited = node.device, None, False
        if was_ready and not self.ended:
            self.triage.node_failed(name, why)

    def node_lost(self, name: str, why: str) -> None:
        if name in self.job.roster.nodes:
            if not self.ended:
                self.triage.node_failed(name, why)
            self._remove({name})

    def pulsed(self, running: Running, rank: int, pulse: Pulse) -> None:
        running.watch.pulse(rank, pulse)
        if pulse.reference_pairs > self.triage.budget.reference_pairs:
            self.job.experience.progressed_at = self.job.now
        self.triage.budget.note_reference(pulse.reference_pairs)

    def step_done(self, running: Running, step: Step) -> None:
        job, seconds = self.job, running.step_done(self.job.now)
        job.timesheet.step_done(step.step, seconds, job.now)
        job.pace.step_done(step.step, seconds, running.launch.layout)
        if found := job.staffing.layouts.step_done(running, seconds, job.now):
            job.outbox.add(act.Announce("StepsTimed", found))
        if not running.stop_asked:
            job.outbox.show("Running", "Training")
        self.triage.step_done(running, step)

    def piece_ready(self, running: Running, piece: SnapshotPiece) -> None:
        job = self.job
        if not (pieces := running.collect(piece)):
            return
        if len({piece.lineage for piece in pieces}) > 1:
            message = f"the ranks disagree on the steps up to {piece.step}"
            self.triage.rank_failed(running, Failure("corrupt", message, running.launch.nodes[0]))
            return
        job.keeper.seal(running, pieces, job.now)
        if piece.last:
            job.end_attempt()
            if piece.step < job.steps:
                job.timesheet.paused("saving" if self._stopping else "resize", job.now)

    def rank_exported(self, running: Running, rank: int) -> None:
        running.exported.add(rank)
        if len(running.exported) == running.launch.layout.world_size:
            self.job.end_attempt()
            self._finishing = True
            self.job.outbox.add(act.FinishRun())

    def committed(self, checkpoint: CheckpointId, stored: Iterable[CheckpointId]) -> None:
        self.job.keeper.saves.committed(checkpoint, stored, self.job.now)
        self.triage.budget.note_checkpoint()

    def rolled_back(self, entry: Rollback, stored: Iterable[CheckpointId]) -> None:
        self.job.keeper.saves.stored = sorted(stored)
        self.triage.rolled_back(entry, skipped_more=entry.skipped != self._skipped)
        self._skipped = entry.skipped

    def finished(self) -> None:
        self.job.outbox.show("Succeeded", "Finished", f"trained {self.job.steps} steps")

    def superseded(self, why: str) -> None:
        self.job.end_attempt()
        self.job.outbox.show("Failed", "Superseded", why)

    def stop(self) -> None:
        """Save, and end as Suspended."""
        self._stopping = True

    def decide(self) -> list[act.Action]:
        job = self.job
        self._drop_silent_nodes()
        if job.running:
            self.triage.look_at(job.running)
        if job.running:
            self._steer(job.running)
        if not (job.running or job.verdict or self._finishing or self.ended):
            self._start()
        if (verdict := job.verdict) and not self.ended:
            if job.keeper.unsaved and job.now < verdict.deadline:
                job.outbox.show("Running", "Saving", f"about to fail: {verdict.message}")
            else:
                job.outbox.show("Failed", verdict.reason, verdict.message)
        if not self.ended:
            job.roster.lift_quarantines(job.now, self._waiting_since)
            job.timesheet.pass_time(job.now)
            job.keeper.tend(job.running, job.attempt, job.now)
        if leaving := {name for name, node in job.roster.nodes.items() if node.leaving}:
            self._release(leaving)
        return job.outbox.take()

    def _release(self, leaving: set[str]) -> None:
        job = self.job
        if not self.ended:
            at_work = job.running.waits_for if job.running else set()
            leaving = leaving - at_work - job.keeper.needed(training=job.running is not None)
        if leaving:
            self._remove(leaving)
            job.outbox.add(*map(act.Release, sorted(leaving)))

    def _remove(self, names: set[str]) -> None:
        for name in names:
            del self.job.roster.nodes[name]
            self.silences.forget(name)
        self.job.roster.last_change = self.job.now
        self.job.keeper.nodes_lost(names)

    def _drop_silent_nodes(self) -> None:
        running, deadline = self.job.running, self.silences.deadline(self.job.timesheet.usual_step)
        # While steps still end, it is only the heartbeats that are late.
        stalled = running and running.watch.seconds_since_step > deadline
        waited_for = running.waits_for if running and stalled else ()
        for name, seconds in self.silences.overdue(waited_for, deadline).items():
            self._fell_silent = True
            self.node_lost(name, f"it was silent for {seconds:.0f} s")

    def _steer(self, running: Running) -> None:
        job = self.job
        if running.stop_asked or running.echo:
            return
        stop = ("Stopping", "saving before the stop") if self._stopping else None
        # Short of memory, the ranks have no slot to stop with until the upload is through.
        may_grow = not (running.save_asked and job.keeper.saves.behind)
        if change := stop or job.staffing.planned_change(running, job.now, may_grow):
            job.outbox.add(act.Announce(*change))
            job.outbox.show(job.outbox.phase, *change)
            if running.loaded:
                running.stop_asked = True
                job.outbox.add(act.AskToSave(job.attempt, running.launch.nodes[0], stop=True))
            else:
                job.end_attempt()

    def _start(self) -> None:
        job, keeper = self.job, self.job.keeper
        start, sources = keeper.start
        step = start.step if start else 0
        task: act.Task = "export" if step == job.steps else "train"
        if keeper.unsaved and (self._stopping or task == "export" or not sources):
            job.outbox.show("Running", "Saving", "storing the newest step")
        elif self._stopping and self.triage.hold_until < math.inf:
            saved = f"step {step} is saved" if step else "no step is saved"
            job.outbox.show("Suspended", "Stopped", saved)
        elif not self._must_pause():
            before = job.latest.launch.nodes if job.latest else ()
            gathered = before or job.roster.gathered(job.now, expect_all=True)
            if gathered and (team := job.staffing.team(task, before, job.now)):
                self._launch(team, task, start, sources if task == "train" else ())
            else:
                self._wait_for_nodes(task)

    def _must_pause(self) -> bool:
        job, roster = self.job, self.job.roster
        may_return = False
        if lost := job.keeper.out_of_reach:
            # After a break in the network nodes come back one by one, which is worth a wait.
            at_stake = (
                lost.taken_at - (job.keeper.saves.taken_at or 0.0) if self._fell_silent else 0
            )
            patience = max(min(at_stake / 2, GATHER_SECONDS), _RETURN_SECONDS)
            may_return = job.now - roster.last_change < patience
        tested = any(node.awaited for node in roster.nodes.values())
        return job.now < self.triage.hold_until or may_return or tested

    def _launch(
        self, team: Team, task: act.Task, start: CheckpointId | None, sources: tuple[str, ...]
    ) -> None:
        job, layout, step = self.job, team.plan.layout, start.step if start else 0
        self._waiting_since, self.nodes_unneeded, self._fell_silent = math.inf, False, False
        self.triage.losses.rewind(step)
        job.attempt += 1
        manifest = job.keeper.snapshots.known[start].manifest if start and sources else None
        norm = self.triage.losses.usual_grad_norm()
        launch = act.Launch(job.attempt, task, team.nodes, layout, start, sources, manifest, norm)
        watch = Watch(layout.world_size, len(team.nodes), team.device.is_cpu)
        job.running = Running(launch, team.plan, team.device, job.workers, job.now, watch)
        for name in team.nodes:
            job.roster.nodes[name].trusted_at = -math.inf
        job.keeper.launched(launch, job.now)
        job.outbox.add(launch)
        if task == "export":
            job.outbox.show("Running", "Exporting", "writing the model")
            return
        job.latest = job.running
        chosen = {name: job.roster.nodes[name].transport for name in team.nodes}
        job.transports.launched(chosen, team.device.is_cpu)
        nodes = f"{len(team.nodes)} node{'s' * (len(team.nodes) > 1)}"
        job.outbox.show(job.outbox.phase, "Starting", f"from step {step} on {nodes} ({layout})")
        job.outbox.add(act.Announce("AttemptStarted", f"training {job.outbox.message}"))

    def _wait_for_nodes(self, task: act.Task) -> None:
        job = self.job
        if isinstance(shortage := job.staffing.shortage(task), NothingFitsError):
            job.fail("NothingFits", f"{shortage}. Another model would need a new output.")
            return
        phase: Phase = "Pending" if job.outbox.phase == "Pending" else "Recovering"
        job.outbox.show(phase, "WaitingForNodes", shortage)
        self._nodes_needed = job.staffing.nodes_needed(task)
        self._waiting_since = min(self._waiting_since, job.now)
        long = job.now - self._waiting_since >= FREE_NODES_SECONDS
        if long and job.roster.nodes and not (job.keeper.unsaved or self.nodes_unneeded):
            self.nodes_unneeded = True
            job.outbox.warn("NodesUnneeded", f"{shortage}; they may go until enough can be had")
