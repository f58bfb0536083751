"""The one training loop. Importing it does no tensor work, so a fork server may preload it."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from outlast_core.attempt import Attempt, Host, StepDetails, StepResult, Wishes
from outlast_core.data.batch import Batches
from outlast_core.data.batches import is_remote, open_batches
from outlast_core.data.chat.stored import open_samples
from outlast_core.data.prepared import labels_of
from outlast_core.data.samples import Samples
from outlast_core.data.text_bytes import tokenizer_file
from outlast_core.planning.resolved import ResolvedJob, ResolvedTraining
from outlast_train.engine.allocator import keep_freed_memory
from outlast_train.engine.feed import Feed
from outlast_train.engine.guard import Guard
from outlast_train.engine.norms import GradientNorms
from outlast_train.engine.optimizer import AdamW
from outlast_train.engine.reference import Reference
from outlast_train.engine.reference_pass import complete_reference
from outlast_train.engine.row_reader import RowReader
from outlast_train.engine.sample_reader import SampleReader
from outlast_train.engine.share import Reader
from outlast_train.engine.start import Progress, fill_state
from outlast_train.engine.timing import PhaseClock
from outlast_train.engine.totals import (
    Tally,
    Totals,
    bits_per_byte,
    checked_sum,
    reduce_step,
    speaks_for_replica,
    tally_of,
)
from outlast_train.engine.vitals import MemoryGauge, watch_layers
from outlast_train.model.decoder import DTYPES, Objective
from outlast_train.objectives.dpo import dpo_loss
from outlast_train.objectives.pretrain import pretrain_loss
from outlast_train.objectives.sft import sft_loss
from outlast_train.parallel.pipeline import run_passes
from outlast_train.parallel.stage import Stage, build_stage
from outlast_train.state.snapshot import Snapshots

_CLIP_EPSILON = 1e-6

# What each forked rank would otherwise import on the way to its first step.
for _module in ("torch._dynamo", "torch.profiler._cupti_monitor", "encodings.idna"):
    with suppress(ModuleNotFoundError):
        import_module(_module)


def train(
    attempt: Attempt, host: Host, device: torch.device, batches: Batches | Samples | None = None
) -> None:
    """Trains to the last step or to a wish to stop, and returns once that step's snapshot is whole.

    Every rank of the default process group calls this.
    """
    job, training = attempt.job, attempt.job.training
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    remote = batches is None and is_remote(job.data, attempt.output)
    stage = build_stage(job.model, DTYPES[training.precision], attempt.layout, device)
    reader = _reader(job, stage, batches or _open_data(job, attempt.output), attempt.output)
    watch_layers(stage, host.vitals)
    host.reached("formed")
    # Before the state is loaded, so that the model is free to hold the starting weights.
    stopped = isinstance(reader, SampleReader) and not complete_reference(attempt, reader, host)
    optimizer = AdamW(stage.masters.weights, training.optimizer)
    progress = fill_state(attempt, stage, optimizer.state(), host.vitals)
    stage.masters.publish()
    host.reached("loaded")
    with (
        closing(Feed(reader, job, attempt.layout.dp, host.vitals, remote)) as feed,
        closing(Snapshots(stage, optimizer.state(), host)) as snapshots,
    ):
        guard = Guard(stage, attempt.usual_grad_norm)
        norms, clock = GradientNorms(stage), PhaseClock(device)
        parts = stage, optimizer, feed, snapshots, guard, norms, clock, host
        held_out = labels_of(job.data.validation, "validation")
        steps = _Steps(training, _objective(job), held_out, *parts)
        memory = MemoryGauge(host.vitals, device)
        while progress.step < training.steps and not stopped:
            progress, wishes = steps.take(progress)
            memory.read()
            if wishes.stop:
                break
            wanted = progress.step in attempt.kept_steps or (wishes.save and not wishes.no_room)
            if wanted and progress.step < training.steps:
                clock.enter("snapshot")
                snapshots.start(progress.step, progress.total_tokens, last=False)
        snapshots.start(progress.step, progress.total_tokens, last=True)
        snapshots.wait_until_done()


def _open_data(job: ResolvedJob, output: str) -> Batches | Samples:
    return (open_batches if job.objective == "pretrain" else open_samples)(
        job.data,
        output,
        seed=job.training.seed,
        global_batch_size=job.training.global_batch_size,
        vocab_size=job.model.vocab_size,
        validation_samples=job.training.validation_samples,
        changes=job.training.changes(),
    )


def _reader(job: ResolvedJob, stage: Stage, data: Batches | Samples, output: str) -> Reader:
    if job.objective == "pretrain":
        return RowReader(cast(Batches, data), job, stage, tokenizer_file(job.data, output))
    samples = cast(Samples, data)
    return SampleReader(samples, job, stage, Reference(samples) if job.objective == "dpo" else None)


def _objective(job: ResolvedJob) -> Objective:
    if job.objective == "dpo":
        return partial(dpo_loss, beta=job.training.beta)
    return sft_loss if job.objective == "sft" else pretrain_loss


@dataclass(frozen=True)
class _Steps:
    training: ResolvedTraining
    objective: Objective
    held_out: list[str]
    """The names of the validation sources."""
    stage: Stage
    optimizer: AdamW
    feed: Feed
    snapshots: Snapshots
    guard: Guard
    norms: GradientNorms
    clock: PhaseClock
    host: Host

    def take(self, before: Progress) -> tuple[Progress, Wishes]:
        step = before.step + 1
        learning_rate = self.training.learning_rate_at(step)
        totals = self._learn(step, learning_rate)
        due = step % self.training.validation_every == 0 or step == self.training.steps
        validation = self._validate() if due and self.feed.validation_size else {}
        targets = round(totals.tally.targets)
        progress = Progress(step, before.total_tokens + targets)
        # This closes the step's last phase. The report counts with the next step's update.
        self.clock.enter("update")
        seconds = self.clock.take_seconds()
        if torch.distributed.get_rank() == 0:
            result = StepResult(
                step=step,
                loss=totals.loss,
                grad_norm=totals.grad_norm,
                learning_rate=learning_rate,
                step_tokens=targets,
                total_tokens=progress.total_tokens,
                time=time.time(),
                sample_digest=totals.digest,
                reward_margin=totals.tally.reward_margin(self.training.beta),
                reward_accuracy=totals.tally.reward_accuracy,
                details=StepDetails(
                    source_losses=totals.source_losses,
                    layer_grad_norms=totals.layer_grad_norms,
                    phase_seconds=seconds,
                ),
                **validation,
            )
            self.host.step_done(result)
        return progress, totals.wishes

    def _learn(self, step: int, learning_rate: float) -> Totals:
        self.clock.enter("data")
        share = self.feed.training(step)
        # The host is asked once, even if the step is computed twice.
        wishes = cache(self._wishes)

        def compute() -> tuple[dict[str, Tensor], Totals]:
            self.clock.enter("passes")
            loss = run_passes(self.stage, share.micro_batches, self.objective)
            self.clock.enter("reduce")
            gradients = self.stage.take_gradients()
            return gradients, reduce_step(self.stage, self.norms, loss, gradients, share, wishes())

        gradients, totals = self.guard.trusted(step, compute)
        excess = (totals.grad_norm + _CLIP_EPSILON) / self.training.optimizer.gradient_clip
        self.clock.enter("snapshot")
        self.snapshots.wait_for_copy()
        self.clock.enter("update")
        # The gradients are still sums, so one division both averages and clips them.
        divisor = totals.tally.terms * max(excess, 1.0)
        self.optimizer.update(gradients, step, learning_rate, divisor)
        self.stage.masters.publish()
        self.host.vitals.ticks += 1
        return totals

    def _wishes(self) -> Wishes:
        wishes = self.host.wishes()
        return wishes.model_copy(update={"no_room": True}) if self.snapshots.writing else wishes

    @torch.no_grad()
    def _validate(self) -> dict[str, Any]:
        self.clock.enter("validation")
        stage, sums = self.stage, []
        for share in self.feed.validation():
            loss = run_passes(stage, share.micro_batches, self.objective)
            by_source = [share.by_source.sums()] if share.by_source else []
            sums.append(torch.cat([loss[None], tally_of(share, stage.device), *by_source]))
        own = torch.stack(sums).sum(0) * speaks_for_replica(stage)
        total, *counted = checked_sum(stage, own, "validation")
        tally = Tally(*counted[: len(Tally._fields)])
        bits, bits_by_source = bits_per_byte(self.held_out, counted[len(tally) :])
        return {
            "validation_loss": total / tally.terms,
            "validation_bits_per_byte": bits,
            "validation_bits_per_byte_by_source": bits_by_source or None,
            "validation_reward_margin": tally.reward_margin(self.training.beta),
            "validation_reward_accuracy": tally.reward_accuracy,
        }
