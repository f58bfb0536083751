"""A job's state as its metrics show it."""

import time
from collections.abc import Mapping

from outlast_api.report import Phase
from outlast_core.output.experience import Experience
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.job_state import JobState
from outlast_core.policy.timesheet import FAULTS, LOSSES
from outlast_observability.metrics import Learning, Nodes, Readings, Reliability, Saving, Speed
from outlast_runtime.progress import Progress
from outlast_runtime.training_run import TrainingRun


def readings_of(
    state: tuple[Phase, str, str], progress: Progress, run: TrainingRun | None
) -> list[Readings]:
    if not run:
        return [_learning(progress), Nodes(state_info={state[:2]: 1}, nodes=0)]
    return [
        _learning(progress),
        _speed(progress, run.coordinator),
        _nodes(state, run.job),
        _saving(progress, run.job),
        _reliability(progress, run.job, run.totals.shown),
    ]


def _learning(progress: Progress) -> Learning:
    meter, records = progress.meter, progress.records
    last, validated, peaks = meter.last, meter.validated, meter.peaks
    return Learning(
        step=progress.step,
        final_step=progress.steps,
        trained_tokens=last and last.total_tokens,
        loss=last and last.loss,
        peak_loss=peaks.loss,
        source_loss={progress.sources[at]: loss for at, loss in meter.source_losses.items()},
        validation_loss=validated and validated.validation_loss,
        validation_bpb=validated and validated.validation_bits_per_byte,
        source_bpb=(validated and validated.validation_bits_per_byte_by_source) or {},
        gradient_norm=last and last.grad_norm,
        peak_gradient_norm=peaks.grad_norm,
        learning_rate=last and last.learning_rate,
        reward_margin=last and last.reward_margin,
        reward_accuracy=last and last.reward_accuracy,
        validation_reward_margin=validated and validated.validation_reward_margin,
        validation_reward_accuracy=validated and validated.validation_reward_accuracy,
        dropped_records=records.dropped if records else {},
        cut_records=records.cut if records else {},
    )


def _speed(progress: Progress, policy: Coordinator) -> Speed:
    meter, latest = progress.meter, policy.job.latest
    if not latest:
        return Speed(tokens_per_second=0)
    plan, rate, seconds = latest.plan, meter.tokens_per_second, meter.step_seconds
    # Until its first step, the meter holds those of the attempt before.
    stepping = policy.job.running is latest and latest.stepped_at is not None
    pace = plan.step_seconds / seconds if seconds and stepping else None
    return Speed(
        tokens_per_second=rate if stepping else 0,
        planned_tokens_per_second=rate and pace and rate / pace,
        mfu_ratio=pace and plan.mfu * pace,
        step_seconds=seconds,
        peak_step_seconds=meter.peaks.seconds,
        planned_step_seconds=plan.step_seconds,
        step_phase_seconds=meter.phase_seconds,
        seconds_left=policy.seconds_left,
    )


def _nodes(state: tuple[Phase, str, str], job: JobState) -> Nodes:
    running, latest = job.running, job.latest
    training = len(running.launch.nodes) if running else 0
    paces = running.watch.paces() if running else {}
    pulses = running.watch.pulses if running else {}
    memory = {rank: pulse.memory_bytes for rank, pulse in pulses.items() if pulse.memory_bytes}
    return Nodes(
        state_info={state[:2]: 1},
        nodes=training,
        spare_nodes=max(len(job.roster.usable()) - training, 0),
        wanted_nodes=job.roster.count,
        quarantined_nodes=len(job.roster.records.quarantined),
        gpus=latest and len(latest.launch.nodes) * job.workers * (not latest.device.is_cpu),
        parallelism=latest.launch.layout.model_dump(include={"dp", "tp", "pp"}) if latest else {},
        node_step_seconds=_by_node(job, {rank: pace.step_seconds for rank, pace in paces.items()}),
        node_slowdown_ratio=_by_node(job, {rank: pace.slowdown for rank, pace in paces.items()}),
        node_device_memory_bytes=_by_node(job, memory),
        device_capacity_bytes=latest and latest.device.memory_bytes,
    )


def _by_node(job: JobState, of_ranks: Mapping[int, float]) -> dict[tuple[str, str], float]:
    """The highest value among each node's ranks."""
    highest: dict[tuple[str, str], float] = {}
    for rank, value in of_ranks.items():
        assert job.running
        # A node may leave as soon as it has exported its part.
        if node := job.roster.nodes.get(name := job.running.node_of(rank)):
            key = name, node.machine
            highest[key] = max(highest.get(key, value), value)
    return highest


def _saving(progress: Progress, job: JobState) -> Saving:
    intervals, saves = job.intervals, job.keeper.saves
    protected, latest = job.keeper.snapshots.newest_protected, job.latest
    return Saving(
        checkpoint_step=progress.checkpoint_step,
        checkpoint_age_seconds=progress.checkpoint_time and time.time() - progress.checkpoint_time,
        checkpoint_size_bytes=saves.last_size,
        checkpoint_upload_seconds=saves.last_seconds,
        checkpoint_cost_seconds=intervals.checkpoint_cost or None,
        checkpoint_interval_seconds=latest and intervals.checkpoint,
        checkpoint_max_interval_seconds=intervals.longest,
        saves_behind=saves.behind is not None,
        snapshot_step=protected and protected.step,
        snapshot_cost_seconds=intervals.snapshot_cost or None,
        snapshot_interval_seconds=intervals.snapshot or None,
    )


def _reliability(progress: Progress, job: JobState, totals: Experience) -> Reliability:
    latest, done = job.latest, progress.step == job.steps
    return Reliability(
        progress_age_seconds=None if done else job.now - job.experience.progressed_at,
        # From zero, or Prometheus would not see a cause's first rise.
        failures_total=dict.fromkeys(FAULTS, 0) | totals.failed_attempts,
        lost_seconds_total=dict.fromkeys(LOSSES, 0) | totals.lost_seconds,
        repeated_steps_total=totals.repeated_steps,
        interruption_time_seconds={
            (cause, each.machine): each.time for cause, each in totals.interruptions.items()
        },
        recovery_seconds=totals.recovery_seconds,
        mean_time_to_failure_seconds=latest and job.intervals.mean_time_to_failure,
        goodput_ratio=job.timesheet.goodput,
        attempt=latest and latest.launch.attempt,
        attempt_start_time_seconds=latest and latest.launched_at,
        attempt_start_step=latest and (latest.launch.start.step if latest.launch.start else 0),
        attempt_phase_seconds=latest.phases if latest else {},
    )
