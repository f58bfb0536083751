"""A job's state as its report shows it."""

from typing import Any

from outlast_api.report import Phase, Report
from outlast_core.policy.coordinator import Coordinator
from outlast_runtime.progress import Progress


def report_of(
    session: str, state: tuple[Phase, str, str], progress: Progress, policy: Coordinator | None
) -> Report:
    nodes, last, validated = _training_nodes(policy), progress.meter.last, progress.meter.validated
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
        tokens_per_second=progress.meter.tokens_per_second if nodes else None,
        checkpoint_step=progress.checkpoint_step,
        notices=list(progress.notices),
        **(_report_on(policy) if policy else {}),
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
