"""A job's state as its report and its metrics show it."""

import time
from typing import Any

from outlast_api.report import Phase, Report
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.job_state import JobState
from outlast_observability.metrics import Readings
from outlast_runtime.progress import Progress


def report_of(
    session: str, state: tuple[Phase, str, str], progress: Progress, policy: Coordinator | None
) -> Report:
    nodes, last, validated = _training_nodes(policy), progress.last, progress.validated
    phase, reason, message = state
    if (progress.objective, reason, progress.step) == ("dpo", "Starting", 0):
        message += "; first, the reference's log-probabilities for the whole run"
    return Report(
        session=session,
        phase=phase,
        reason=reason,
        message=message,
        nodes=list(nodes),
        step=progress.step,
        steps=progress.steps,
        parameters=progress.parameters,
        records=progress.records,
        loss=last.loss if last else None,
        validation_loss=validated.validation_loss if validated else None,
        reward_margin=last.reward_margin if last else None,
        reward_accuracy=last.reward_accuracy if last else None,
        tokens_per_second=progress.tokens_per_second if nodes else None,
        checkpoint_step=progress.checkpoint_step,
        notices=list(progress.notices),
        **(_report_on(policy) if policy else {}),
    )


def readings_of(progress: Progress, policy: Coordinator | None) -> Readings:
    last, validated, nodes = progress.last, progress.validated, len(_training_nodes(policy))
    return Readings(
        step=progress.step,
        nodes=nodes,
        loss=last.loss if last else None,
        validation_loss=validated.validation_loss if validated else None,
        reward_margin=last.reward_margin if last else None,
        reward_accuracy=last.reward_accuracy if last else None,
        validation_reward_margin=validated.validation_reward_margin if validated else None,
        validation_reward_accuracy=validated.validation_reward_accuracy if validated else None,
        dropped_records=progress.records.dropped if progress.records else {},
        cut_records=progress.records.cut if progress.records else {},
        gradient_norm=last.grad_norm if last else None,
        learning_rate=last.learning_rate if last else None,
        tokens_per_second=progress.tokens_per_second if nodes else 0.0,
        checkpoint_step=progress.checkpoint_step,
        checkpoint_age_seconds=progress.checkpoint_time and time.time() - progress.checkpoint_time,
        **(_readings_on(policy.job, nodes) if policy else {}),
    )


def _training_nodes(policy: Coordinator | None) -> tuple[str, ...]:
    return policy.job.running.launch.nodes if policy and policy.job.running else ()


def _report_on(policy: Coordinator) -> dict[str, Any]:
    job = policy.job
    fields: dict[str, Any] = {
        "connected": list(job.roster.nodes),
        "quarantined": list(job.roster.records.quarantined.values()),
        "nodes_unneeded": policy.nodes_unneeded,
        "nodes_needed": policy.nodes_needed,
        "transport": job.transports.in_use,
        "seconds_left": policy.seconds_left,
        "saves_behind": job.keeper.saves.behind,
        "reference_pairs": policy.triage.budget.reference_pairs,
    }
    if job.latest:
        layout = job.latest.launch.layout
        fields |= {"dp": layout.dp, "tp": layout.tp, "pp": layout.pp}
        fields["attempt"] = job.latest.launch.attempt
    return fields


def _readings_on(job: JobState, training: int) -> dict[str, Any]:
    intervals, protected = job.intervals, job.keeper.snapshots.newest_protected
    fields: dict[str, Any] = {
        "spare_nodes": max(len(job.roster.usable()) - training, 0),
        "saves_behind": job.keeper.saves.behind is not None,
        "snapshot_step": protected.step if protected else None,
        "repeated_steps_total": job.experience.repeated_steps,
        "goodput_ratio": job.timesheet.goodput,
        "lost_seconds_total": job.experience.lost_seconds,
    }
    if latest := job.latest:
        fields |= {
            "attempt": latest.launch.attempt,
            "attempt_start_time_seconds": latest.launched_at,
            "attempt_start_step": latest.launch.start.step if latest.launch.start else 0,
            "attempt_phase_seconds": latest.phases,
            "snapshot_cost_seconds": intervals.snapshot_cost,
            "snapshot_interval_seconds": intervals.snapshot,
            "checkpoint_cost_seconds": intervals.checkpoint_cost,
            "checkpoint_interval_seconds": intervals.checkpoint,
            "mean_time_to_failure_seconds": intervals.mean_time_to_failure,
        }
    return fields
