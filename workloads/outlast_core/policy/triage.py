"""What each kind of fault leads to."""

import math

from outlast_core.output.log import CheckpointId, Rollback
from outlast_core.policy.actions import RecordRollback
from outlast_core.policy.failures import Cause, FailureBudget
from outlast_core.policy.job_state import JobState
from outlast_core.policy.running import Failure, Running
from outlast_core.policy.silence import Silences
from outlast_core.policy.spikes import SKIP_TRIES, Losses, Rollbacks, Step, Trouble
from outlast_core.policy.timesheet import Fault

# A broken collective is the echo of some other fault, and an exception may be. That fault gets
# this long to show itself, and a node that has fallen silent gets until its deadline.
_ECHO_SECONDS = 1.0
_STORE_RETRY_SECONDS = 5.0
_COUNTED_AS: dict[Cause, Fault] = {
    "hang": "hang",
    "memory": "memory",
    "corrupt": "numerics",
    "notFinite": "numerics",
    "damaged": "store",
    "store": "store",
}


class Triage:
    def __init__(
        self, job: JobState, silences: Silences, budget: FailureBudget, roll_back: bool, skip: bool
    ) -> None:
        self.budget, self._silences = budget, silences
        self.losses = Losses(job.past.steps, job.past.new_data_steps)
        self.hold_until = -math.inf
        """No attempt may start before this."""
        self._job, self._roll_back, self._skip = job, roll_back, skip
        self._rollbacks = Rollbacks(
            job.past.rollback, job.past.highest_step, job.past.new_data_steps, job.past.floors
        )
        self._rollbacks.skipped = job.past.all_skipped
        self._last_loss: tuple[float, str] = -math.inf, ""
        self._spiked_on: tuple[str, ...] = ()

    @property
    def _may_go_back(self) -> bool:
        return self._roll_back and (self._skip or not self._rollbacks.under_way)

    def node_failed(self, name: str, why: str) -> None:
        """Its agent or its workers are gone."""
        job, node = self._job, self._job.roster.nodes[name]
        was_in_use = job.running is not None and name in job.running.waits_for
        if was_in_use:
            job.recover("node", "NodeLost", f"lost {name}: {why}", node.machine)
        # Where many go at once, the fault is more likely the network's or the head's.
        at, machine = self._last_loss
        if not node.leaving and (machine == node.machine or job.now - at > _ECHO_SECONDS):
            job.roster.records.strike(node.machine, why, job.now, hold=True)
        self._last_loss = job.now, node.machine
        if was_in_use and self.budget.exhausted_by_node_loss(job.now):
            job.fail("TrainingFailed", f"nodes keep dying at the same steps; last, {name}: {why}")

    def rank_failed(self, running: Running, failure: Failure) -> None:
        if failure.cause in ("link", "peer", "error"):
            # An exception explains a broken collective, but not the other way round.
            if not running.echo or failure.cause == "error" != running.echo[1].cause:
                running.echo = self._silences.clock, failure
        elif failure.cause == "notFinite" and self._may_go_back:
            step = failure.step
            self._go_back(
                running, "NotFinite", Trouble(step, range(step, step + 1), failure.message)
            )
        else:
            self._attempt_failed(running, failure)

    def step_done(self, running: Running, step: Step) -> None:
        job = self._job
        self.budget.note_step(step.step)
        if trouble := self.losses.add(step):
            if self._may_go_back:
                self._go_back(running, "LossSpike", trouble)
            else:
                replayed = "; it did so in a replay too, so training goes on"
                job.outbox.warn("LossSpike", trouble.message + replayed * self._roll_back)
                self._rollbacks.give_up()
        elif (over := self._rollbacks.passed(step.step, job.steps)) and over.tries == 1:
            where = ", ".join(self._spiked_on) or "the nodes of an earlier attempt"
            job.outbox.warn(
                "HardwareSuspected",
                f"step {over.onset} went wrong on {where}, but not in its replay",
            )

    def look_at(self, running: Running) -> None:
        """For the faults that only time shows."""
        job, watch = self._job, running.watch
        if running.echo:
            at, failure = running.echo
            waited = self._silences.clock - at >= _ECHO_SECONDS
            if waited and self._silences.all_heard(running.waits_for, at + _ECHO_SECONDS / 2):
                self._attempt_failed(running, failure)
        elif running.launch.task != "train":
            return
        elif watch.hangs(
            running.expected_step(job.timesheet.longest_step), self.budget.failures["hang"]
        ):
            self._attempt_failed(running, self._hang_of(running))
        elif slow := watch.straggler():
            self._straggles(running, *slow)

    def _hang_of(self, running: Running) -> Failure:
        still = f"{running.watch.still_seconds:.0f} s"
        if (rank := running.culprit_among(running.watch.suspects())) is None:
            return Failure("hang", f"no rank has moved for {still}", running.launch.nodes[0])
        node = running.node_of(rank)
        return Failure("hang", f"rank {rank} on {node}: has not moved for {still}", node, rank)

    def _straggles(self, running: Running, rank: int, factor: float) -> None:
        name = running.node_of(rank)
        job, machine = self._job, self._job.roster.nodes[name].machine
        message = f"rank {rank} on {name} computes {factor:.1f} times as slowly as the others"
        if machine not in running.slow_machines:
            running.slow_machines.add(machine)
            job.outbox.warn("Straggler", message, machine)
        if job.staffing.can_do_without(machine):
            job.roster.records.quarantine(machine, message, job.now)

    def _attempt_failed(self, running: Running, failure: Failure) -> None:
        job, cause, message = self._job, failure.cause, failure.message
        leaving = [name for name in running.waits_for if job.roster.nodes[name].leaving]
        if leaving and cause in ("link", "crash", "error"):
            # A machine that shuts down may take its network or its GPUs away first. An error of
            # the job's own will come again without it.
            message = f"{message}, while {min(leaving)} was leaving"
            job.recover("node", "RankFailed", message, job.roster.nodes[min(leaving)].machine)
            return
        if cause == "memory" and not job.staffing.layouts.ran_out(running.plan, running.device):
            cause, message = "error", f"{message}; no layout on these nodes needs less memory"
        # The job is not given up for what may be one machine's fault.
        benched = self._bench_if_it_keeps_failing(running, failure)
        # Any node may be the first to notice a broken link or a lack of memory.
        known = failure.rank is not None or cause in ("crash", "error")
        culprit = self._machine_of(running, failure) if known else ""
        fault = _COUNTED_AS.get(failure.cause, "rank")
        if self.budget.exhausted_by(cause, benched):
            reason = "InvalidInput" if cause == "input" else "TrainingFailed"
            job.fail(reason, message, culprit, fault)
            return
        match cause:
            case "damaged" | "peer" if running.launch.start:
                self._fall_back(running.launch.start, bool(running.launch.sources), message)
            case "store":
                self.hold_until = job.now + _STORE_RETRY_SECONDS
                job.recover(fault, "StoreUnavailable", message)
            case "memory":
                job.recover(fault, "OutOfMemory", f"{message}; going on in a leaner layout")
            case "hang":
                job.recover(fault, "RankHung", message, culprit, stack_of=failure.rank or 0)
                self._blame(running, failure)
            case "corrupt":
                start = job.keeper.start[0]
                again = f"rolling back to step {start.step if start else 0}"
                job.recover(fault, "WrongResult", f"{message}; {again}", culprit)
                self._blame(running, failure)
            case "notFinite":
                job.recover(fault, "NotFinite", message)
            case _:
                job.recover(fault, "RankFailed", message, culprit)
        if cause == "crash":
            machine = job.roster.nodes[failure.node].machine
            job.roster.records.strike(machine, message, job.now, hold=False)
        elif cause == "link" and (earlier := self.budget.failures[cause] - 1):
            # The tries then outlast some minutes without a network.
            self.hold_until = job.now + 2**earlier

    def _machine_of(self, running: Running, failure: Failure) -> str:
        name = failure.node if failure.rank is None else running.node_of(failure.rank)
        return self._job.roster.nodes[name].machine

    def _bench_if_it_keeps_failing(self, running: Running, failure: Failure) -> bool:
        if failure.rank is None and failure.cause not in ("link", "crash", "error"):
            return False
        job, machine = self._job, self._machine_of(running, failure)
        if benched := self.budget.keeps_failing(machine) and job.staffing.can_do_without(machine):
            job.roster.records.quarantine(machine, failure.message, job.now)
        return benched

    def _blame(self, running: Running, failure: Failure) -> None:
        roster = self._job.roster
        if failure.rank is None:
            roster.examine(running.launch.nodes, awaited=True)
        else:
            name = running.node_of(failure.rank)
            roster.records.strike(roster.nodes[name].machine, failure.message, self._job.now, True)
            roster.examine([name], awaited=False)

    def _fall_back(self, damaged: CheckpointId, in_memory: bool, message: str) -> None:
        job, keeper = self._job, self._job.keeper
        if in_memory and keeper.snapshots.try_other_holders(damaged):
            job.recover("rank", "RankFailed", message)
            return
        # A checkpoint's damage may have come from its snapshot.
        keeper.discard([damaged])
        if not in_memory:
            keeper.saves.damaged.add(damaged)
        reason = "SnapshotLost" if in_memory else "CheckpointDamaged"
        if (earlier := keeper.start[0]) or not keeper.saves.stored:
            step = earlier.step if earlier else 0
            job.recover("store", reason, f"{message}; going back to step {step}")
        else:
            job.fail(
                "CheckpointDamaged", f"{message}; there is no earlier checkpoint", fault="store"
            )

    def _go_back(self, running: Running, reason: str, trouble: Trouble) -> None:
        job = self._job
        job.keeper.discard_all()
        if not (entry := self._rollbacks.next(trouble, job.past.epoch, job.attempt)):
            tried = f"a replay and {SKIP_TRIES} skips of its batches did not help"
            job.fail("TrainingFailed", f"{trouble.message}; {tried}", fault="numerics")
            return
        job.recover("numerics", reason, trouble.message)
        job.roster.examine(running.launch.nodes, awaited=True)
        job.outbox.add(RecordRollback(entry))
        self._spiked_on, self.hold_until = running.launch.nodes, math.inf

    def rolled_back(self, entry: Rollback, skipped_more: bool) -> None:
        """The entry is in the log, so whoever resumes the run skips the same batches."""
        job, start = self._job, self._job.keeper.start[0]
        step = start.step if start else 0
        self.hold_until = -math.inf
        self.budget.start_over(step)
        job.outbox.warn("RolledBack", f"going back to step {step}")
        if skipped_more:
            last = entry.skipped[-1]
            phases = ", ".join(p.model_dump_json(exclude_none=True) for p in entry.skipped)
            job.outbox.warn(
                "BatchesSkipped",
                f"step {last.from_step} passes over {last.skip_steps} batches. All the skips so "
                f"far, to add to spec.training.phases to repeat this run: [{phases}]",
            )
