"""A replica's rows of a pretraining batch."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from outlast_core.data.batch import Batch, Batches
from outlast_core.data.order import BatchSlots
from outlast_core.planning.resolved import ResolvedJob
from outlast_train.engine.share import HostShare, Share, digest_of
from outlast_train.engine.sources import split_by_source
from outlast_train.model.micro_batch import MicroBatch, micro_batch
from outlast_train.parallel.stage import Stage


@dataclass(frozen=True)
class RowReader:
    batches: Batches
    job: ResolvedJob
    stage: Stage

    @property
    def validation_size(self) -> int:
        return self.batches.validation_rows

    @cached_property
    def _slots(self) -> BatchSlots:
        return BatchSlots(self.job.training.global_batch_size, self.job.training.changes())

    def training(self, batch: int) -> HostShare:
        whole = range(len(self._slots[batch]))
        own = self._own(whole)
        rows = self.batches.training(batch, own) if own else None
        share = partial(self._share, rows, own, len(whole))
        if (count := len(self.job.data.sources)) < 2:
            return share
        sources = rows.sample_ids[:, 0] if rows else np.zeros(0, np.int64)
        targets = rows.weights.sum(1, np.float64) if rows else np.zeros(0)
        length = self.job.data.sequence_length
        length += -length % self.stage.layout.tp
        return lambda: split_by_source(share(), count, sources, targets, length)

    def validation(self, rows: range) -> HostShare:
        own = self._own(rows)
        return partial(self._share, self.batches.validation(own) if own else None, own, len(rows))

    def _own(self, rows: range) -> range:
        own = self.stage.layout.rows_of(self.stage.groups.place.replica, len(rows))
        return rows[own.start : own.stop]

    def _share(self, batch: Batch | None, rows: range, all_rows: int) -> Share:
        layout, masked = self.stage.layout, self.job.data.mask_between_documents
        size = layout.micro_batch_size
        wanted = math.ceil(all_rows / (layout.dp * size)) if layout.replicas_keep_step else 1
        fillers = [self._filler() for _ in range(math.ceil(len(rows) / size), wanted)]
        if batch is None:
            return Share(fillers)
        micro_batches = [
            micro_batch(batch, slice(start, start + size), self.stage.device, masked, layout.tp)
            for start in range(0, len(rows), size)
        ]
        contents = zip(batch.sample_ids, batch.tokens, batch.targets, batch.weights, strict=True)
        digest = digest_of(zip(rows, contents, strict=True))
        return Share(micro_batches + fillers, float(batch.weights.sum(dtype=np.float64)), digest)

    def _filler(self) -> MicroBatch:
        tokens = torch.zeros(1, self.stage.layout.tp, dtype=torch.int64, device=self.stage.device)
        return MicroBatch(tokens, tokens, tokens.float())
