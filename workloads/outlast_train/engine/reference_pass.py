"""Computes what DPO's reference still lacks, with the model itself at its starting weights."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from outlast_api.errors import OutlastError
from outlast_core.attempt import Attempt, Host
from outlast_core.data.samples import SampleId
from outlast_core.storage import StoreUnavailableError
from outlast_train.engine.feed import patiently
from outlast_train.engine.reference import NodeCopy, Reference, ReferenceFiles
from outlast_train.engine.sample_reader import SampleReader
from outlast_train.engine.start import load_weights
from outlast_train.engine.totals import checked_sum, speaks_for_replica
from outlast_train.engine.vitals import excused
from outlast_train.model.micro_batch import on_device
from outlast_train.objectives.dpo import dpo_loss
from outlast_train.parallel.pipeline import run_passes
from outlast_train.parallel.waiting import waiting

# A fault undoes no more than the longer of these, and a pass of ten hours leaves 350 files.
SAVE_SECONDS = 2.0
_SAVE_SHARE = 0.02


def complete_reference(attempt: Attempt, reader: SampleReader, host: Host) -> bool:
    """Returns False if the host wished to stop first. It may overwrite the stage's weights."""
    if reader.reference is None:
        return True
    return _Pass(attempt, reader, reader.reference, host).run()


class _Pass:
    """All ranks hold the same reference throughout, so they take the same branches."""

    def __init__(
        self, attempt: Attempt, reader: SampleReader, reference: Reference, host: Host
    ) -> None:
        self._attempt, self._reference, self._host = attempt, reference, host
        self._training, self._reader, self._stage = attempt.job.training, reader, reader.stage
        self._files = ReferenceFiles(reference, attempt.output) if dist.get_rank() == 0 else None
        self._copy = NodeCopy(reference, attempt)
        self._unknown = 0
        self._has_weights = self._stop = False

    def run(self) -> bool:
        first_step = self._load()
        self._unknown = self._reference.unknown_training_pairs()
        began = saved = time.monotonic()
        for batch, ids in self._batches(first_step):
            computed = self._cover(ids, held_out=batch is None)
            self._host.vitals.ticks += 1
            if self._files and (computed or batch):
                self._files.note(self._reference.numbers(ids, batch is None), batch)
            if self._stop:
                break
            if time.monotonic() - saved >= max(SAVE_SECONDS, _SAVE_SHARE * (saved - began)):
                # The next save takes along what this one could not store.
                with suppress(StoreUnavailableError):
                    self._save()
                saved = time.monotonic()
        patiently(self._save)
        if not self._stop:
            self._copy.save()
        return not self._stop

    def _load(self) -> int:
        """Returns the first step of whose batch some pairs may be unknown."""
        stage, step = self._stage, 1
        holder = self._first_with_a_copy()
        source = holder or 0
        if holder is not None:
            step = self._training.steps + 1
        elif self._files:
            with excused(self._host.vitals):
                covered = patiently(self._files.load)
            while step <= self._training.steps and self._training.batch_at(step) in covered:
                step += 1
        message = on_device(np.append(self._reference.log_odds, step), stage.device)
        if dist.get_rank() == source:
            stage.audit.sent(message, dist.get_world_size())
        with waiting():
            dist.broadcast(message, source)
        stage.audit.received(message)
        checked_sum(stage, message[:0], "the reference's broadcast")
        values = message.cpu().numpy()
        self._reference.log_odds[:] = values[:-1]
        self._report_stored()
        return int(values[-1])

    def _first_with_a_copy(self) -> int | None:
        """Rank 0 may be on a spare that has never trained."""
        flags = np.zeros(dist.get_world_size())
        flags[dist.get_rank()] = self._copy.load()
        own = on_device(flags, self._stage.device)
        summed = checked_sum(self._stage, own, "the search for the reference")
        return next((rank for rank, flag in enumerate(summed) if flag), None)

    def _batches(self, first_step: int) -> Iterator[tuple[int | None, list[SampleId]]]:
        """As training takes them: the same packing rounds alike, so its first loss is ln 2."""
        for step in range(first_step, self._training.steps + 1):
            if not self._unknown:
                break
            batch = self._training.batch_at(step)
            yield batch, self._reader.samples.training_ids(batch)
        ids, size = self._reader.validation_ids, self._training.global_batch_size
        for start in range(0, len(ids), size):
            yield None, ids[start : start + size]

    def _cover(self, ids: list[SampleId], held_out: bool) -> bool:
        """Returns whether any of the pairs was unknown."""
        unknown = np.isnan(self._reference.of(ids, held_out))
        if not unknown.any():
            return False
        ids = [id for id, wanted in zip(ids, unknown, strict=True) if wanted]
        numbers = self._reference.numbers(ids, held_out)
        self._reference.log_odds[numbers] = self._compute(ids, held_out)
        self._unknown -= 0 if held_out else len(set(ids))
        return True

    @torch.no_grad()
    def _compute(self, ids: list[SampleId], held_out: bool) -> list[float]:
        attempt, stage, vitals = self._attempt, self._stage, self._host.vitals
        if not self._has_weights:
            load_weights(attempt.job, stage, vitals)
            stage.masters.publish()
            self._has_weights = True
        with excused(vitals):
            # Against a reference of zeros, a pair's gain is its log-odds.
            share = patiently(partial(self._reader.read, ids, held_out, np.zeros(len(ids))))()
        run_passes(stage, share.micro_batches, partial(dpo_loss, beta=1.0))
        own = torch.zeros(len(ids) + 1, dtype=torch.float64, device=stage.device)
        if speaks_for_replica(stage):
            places = on_device(np.array(share.pair_places, np.int64), stage.device)
            own[places] = share.gains(stage.device)
        own[-1:].fill_(self._host.wishes().stop)
        *log_odds, stop = checked_sum(stage, own, "the reference's pass")
        if not all(map(math.isfinite, log_odds)):
            raise OutlastError("the starting weights give a log-probability that is not finite")
        self._stop = stop > 0
        return log_odds

    def _save(self) -> None:
        if self._files:
            with excused(self._host.vitals):
                self._files.save()
            self._report_stored()

    def _report_stored(self) -> None:
        self._host.vitals.reference_pairs = self._reference.known_pairs()
