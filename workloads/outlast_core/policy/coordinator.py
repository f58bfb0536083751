"""Decides what a job does next, from events and time alone.

The supervisor calls a method for each event, and then `decide`, whose actions it carries out.
Nothing here reads a clock or does I/O, so tests and simulations run the real policy.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from outlast_api.report import ENDED, Phase
from outlast_core.attempt import SnapshotPiece
from outlast_core.output.log import CheckpointId
from outlast_core.output.writer import manifest_of
from outlast_core.planning.devices import Device
from outlast_core.planning.planner import NothingFitsError, Plan
from outlast_core.policy import actions as act
from outlast_core.policy.failures import Cause, FailureBudget
from outlast_core.policy.roster import SILENCE_SECONDS, Node, Roster
from outlast_core.policy.saves import Saves

# A broken collective is the echo of some other fault, which gets this long to show itself.
_ECHO_SECONDS = 1.0
_STORE_RETRY_SECONDS = 5.0


@dataclass
class Running:
    launch: act.Launch
    stepped_at: float | None = None
    step_seconds: float = 0.0
    save_asked: bool = False
    stop_asked: bool = False
    pieces: list[SnapshotPiece] = field(default_factory=list)
    exported: set[int] = field(default_factory=set)
    broken_link: tuple[float, str] | None = None


class Coordinator:
    def __init__(
        self,
        *,
        steps: int,
        interval: float,
        epoch: int,
        last_attempt: int,
        roster: Roster,
        checkpoints: Iterable[CheckpointId],
        plan: Callable[[int, Device], Plan],
    ) -> None:
        self.roster = roster
        self.saves = Saves(checkpoints)
        self.attempt = last_attempt
        self.running: Running | None = None
        self.latest: act.Launch | None = None
        """The last attempt that trained, or still does."""
        self.phase: Phase = "Recovering" if self.saves.stored else "Pending"
        self.reason, self.message = "WaitingForNodes", ""
        self._steps, self._interval, self._epoch, self._plan = steps, interval, epoch, plan
        self._budget = FailureBudget()
        self._actions: list[act.Action] = []
        self._stopping = self._finishing = False
        self._now = self._not_before = 0.0

    @property
    def state(self) -> tuple[Phase, str, str]:
        return self.phase, self.reason, self.message

    def node_connected(self, name: str) -> None:
        self.roster.nodes[name] = Node()

    def node_heard(self, name: str) -> None:
        self.roster.nodes[name].silence = 0.0

    def node_ready(self, name: str, device: Device, now: float) -> None:
        self.roster.nodes[name].device = device
        self.roster.last_ready = now

    def node_leaving(self, name: str) -> None:
        self.roster.nodes[name].leaving = True

    def node_lost(self, name: str, why: str) -> None:
        if name in self.roster.nodes:
            self.node_unready(name, why)
            self.saves.node_lost(name)
            del self.roster.nodes[name]

    def node_unready(self, name: str, why: str) -> None:
        """The node's workers are gone, but its agent and its snapshots are not."""
        self.roster.nodes[name].device = None
        if self.running and name in self.running.launch.nodes:
            self._recover("NodeLost", f"lost {name}: {why}")
            if self._budget.exhausted_by_node_loss(self._now):
                self.fail(
                    "TrainingFailed", f"nodes keep dying at the same steps; last, {name}: {why}"
                )

    def time_passed(self, seconds: float) -> None:
        for name in self.roster.fall_silent(seconds):
            self.node_lost(name, f"it was silent for {SILENCE_SECONDS:.0f} s")

    def current(self, attempt: int) -> Running | None:
        """None for an attempt that is over, whose late messages mean nothing."""
        return self.running if self.running and self.attempt == attempt else None

    def step_done(self, attempt: int, step: int, now: float) -> None:
        if running := self.current(attempt):
            running.step_seconds = 0.0 if running.stepped_at is None else now - running.stepped_at
            running.stepped_at = now
            self._budget.note_step(step)
            if not running.stop_asked:
                self._set("Running", "Training")

    def piece_ready(self, attempt: int, piece: SnapshotPiece, now: float) -> None:
        if not (running := self.current(attempt)):
            return
        running.pieces.append(piece)
        pieces = [other for other in running.pieces if other.step == piece.step]
        launch = running.launch
        if len(pieces) < launch.layout.world_size:
            return
        running.pieces = [other for other in running.pieces if other.step > piece.step]
        running.save_asked = False
        checkpoint = CheckpointId(self._epoch, attempt, piece.step)
        manifest = manifest_of(pieces, launch.layout)
        self._actions.append(self.saves.begin(checkpoint, manifest, launch.nodes, now))
        if piece.last:
            self._end_attempt()
            self._set("Running", "Saving", f"storing step {piece.step}")

    def uploaded(self, name: str, checkpoint: CheckpointId) -> None:
        if commit := self.saves.uploaded(checkpoint, name):
            self._actions.append(commit)

    def committed(self, checkpoint: CheckpointId, stored: Iterable[CheckpointId]) -> None:
        self.saves.committed(checkpoint, stored)
        self._budget.note_checkpoint()

    def rank_exported(self, attempt: int, rank: int) -> None:
        if running := self.current(attempt):
            running.exported.add(rank)
            if len(running.exported) == running.launch.layout.world_size:
                self._end_attempt()
                self._finishing = True
                self._actions.append(act.FinishRun())

    def rank_failed(self, attempt: int, cause: Cause, message: str, now: float) -> None:
        if not (running := self.current(attempt)):
            return
        if cause == "link":
            running.broken_link = running.broken_link or (now, message)
        else:
            self._attempt_failed(running, cause, message, now)

    def stop(self) -> None:
        """Save, and end as Suspended."""
        self._stopping = True

    def finished(self) -> None:
        self._set("Succeeded", "Finished", f"trained {self._steps} steps")

    def fail(self, reason: str, message: str) -> None:
        self._end_attempt()
        self._set("Failed", reason, message)

    def decide(self, now: float) -> list[act.Action]:
        self._now = now
        if self.running:
            self._steer(self.running, now)
        if not (self.running or self.saves.busy or self._finishing or self.phase in ENDED):
            self._start(now)
        for name in [name for name, node in self.roster.nodes.items() if node.leaving]:
            at_work = self.running and name in self.running.launch.nodes
            if self.phase in ENDED or not (at_work or self.saves.needs(name)):
                del self.roster.nodes[name]
                self._actions.append(act.Release(name))
        actions, self._actions = self._actions, []
        return actions

    def _steer(self, running: Running, now: float) -> None:
        if running.broken_link:
            since, message = running.broken_link
            if now - since >= _ECHO_SECONDS:
                self._attempt_failed(running, "link", message, now)
        elif not running.stop_asked and (change := self._planned_change(running, now)):
            self._actions.append(act.Announce(*change))
            self._set(self.phase, *change)
            if running.stepped_at is None:
                self._end_attempt()
            else:
                running.stop_asked = True
                self._ask_to_save(running, stop=True)
        elif self._save_is_due(running, now):
            running.save_asked = True
            self._ask_to_save(running, stop=False)

    def _planned_change(self, running: Running, now: float) -> tuple[str, str] | None:
        nodes = running.launch.nodes
        if self._stopping:
            return "Stopping", "saving before the stop"
        if leaving := [name for name in nodes if self.roster.nodes[name].leaving]:
            return "Shrinking", f"saving before {', '.join(leaving)} leaves"
        more = running.launch.task == "train" and len(self.roster.usable()) > len(nodes)
        # Growing goes through the store, so training would stand still until that is back.
        store_is_ready = not (self.saves.busy or self.saves.store_down)
        if more and store_is_ready and self.roster.gathered(now, expect_all=False):
            plan = self._plan_for(len(self.roster.usable()))
            if isinstance(plan, Plan) and plan.nodes > len(nodes):
                return "Growing", f"going from {len(nodes)} to {plan.nodes} nodes"
        return None

    def _save_is_due(self, running: Running, now: float) -> bool:
        if running.stepped_at is None or running.save_asked or running.stop_asked:
            return False
        # A wish waits up to a step to be seen, and the snapshot takes up to one more.
        return self.saves.is_due(now + 2 * running.step_seconds, self._interval)

    def _ask_to_save(self, running: Running, stop: bool) -> None:
        self._actions.append(act.AskToSave(self.attempt, running.launch.nodes[0], stop))

    def _start(self, now: float) -> None:
        newest = self.saves.newest
        step = newest.step if newest else 0
        if self._stopping:
            self._set(
                "Suspended", "Stopped", f"step {step} is saved" if step else "no step is saved"
            )
            return
        if now < self._not_before:
            return
        task: act.Task = "export" if step == self._steps else "train"
        usable = self.roster.usable()
        if not (plan := self._plan_or_wait(len(usable), task, now)):
            return
        self.attempt += 1
        launch = act.Launch(self.attempt, task, tuple(usable[: plan.nodes]), plan.layout, newest)
        self.running = Running(launch)
        if self.saves.taken_at is None:
            self.saves.taken_at = now
        self._actions.append(launch)
        if task == "export":
            self._set("Running", "Exporting", "writing the model")
        else:
            self.latest = launch
            nodes = f"{plan.nodes} node{'s' * (plan.nodes > 1)}"
            self._set(self.phase, "Starting", f"from step {step} on {nodes} ({plan.layout})")
            self._actions.append(act.Announce("AttemptStarted", f"training {self.message}"))

    def _plan_or_wait(self, ready: int, task: act.Task, now: float) -> Plan | None:
        roster = self.roster
        needed = roster.minimum if task == "train" else 1
        waiting = f"{ready} of {roster.count} nodes are ready"
        plan = self._plan_for(ready) if ready >= needed else None
        if isinstance(plan, Plan) and (self.latest or roster.gathered(now, expect_all=True)):
            return plan
        if isinstance(plan, NothingFitsError):
            if isinstance(refusal := self._plan_for(roster.count), NothingFitsError):
                self.fail("NothingFits", f"{refusal}. Another model would need a new output.")
                return None
            waiting += ", too few for this model and layout"
        elif plan is None:
            waiting += f", and at least {needed} must be"
        self._set(
            "Pending" if self.phase == "Pending" else "Recovering", "WaitingForNodes", waiting
        )
        return None

    def _plan_for(self, nodes: int) -> Plan | NothingFitsError:
        try:
            return self._plan(nodes, self.roster.smallest_device())
        except NothingFitsError as refusal:
            return refusal

    def _attempt_failed(self, running: Running, cause: Cause, message: str, now: float) -> None:
        if self._budget.exhausted_by(cause):
            self.fail("InvalidInput" if cause == "input" else "TrainingFailed", message)
        elif cause == "damaged" and running.launch.checkpoint:
            self.saves.mark_damaged(running.launch.checkpoint)
            if earlier := self.saves.newest:
                self._recover("CheckpointDamaged", f"{message}; going back to step {earlier.step}")
            else:
                self.fail("CheckpointDamaged", f"{message}; there is no earlier checkpoint")
        elif cause == "store":
            self._not_before = now + _STORE_RETRY_SECONDS
            self._recover("StoreUnavailable", message)
        else:
            self._recover("RankFailed", message)

    def _recover(self, reason: str, message: str) -> None:
        self._end_attempt()
        self._set("Recovering", reason, message)
        self._actions.append(act.Announce(reason, message, warning=True))

    def _end_attempt(self) -> None:
        if self.running:
            self._actions.append(act.Abort(self.running.launch.nodes))
            self.running = None

    def _set(self, phase: Phase, reason: str, message: str = "") -> None:
        self.phase, self.reason, self.message = phase, reason, message
