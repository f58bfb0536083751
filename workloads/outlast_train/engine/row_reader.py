"""A replica's rows of a pretraining batch."""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outlast_core.data.batch import Batch, Batches
from outlast_core.data.order import BatchSlots
from outlast_core.data.text_bytes import TextBytes
from outlast_core.planning.resolved import ResolvedJob
from outlast_train.engine.share import HostShare, Share, digest_of
from outlast_train.engine.sources import split_by_source
from outlast_train.engine.totals import speaks_for_replica
from outlast_train.model.micro_batch import MicroBatch, micro_batch
from outlast_train.parallel.stage import Stage


@dataclass(frozen=True)
class RowReader:
    batches: Batches
    job: ResolvedJob
    stage: Stage
    tokenizer_file: str | None = None
    """If validation counts bytes."""
    _counted: dict[range, NDArray[np.int64]] = field(default_factory=dict)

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
        targets = rows.weights.sum(1, np.float64) if rows else np.zeros(0)
        return self._by_source(share, count, rows, targets)

    def validation(self, rows: range) -> HostShare:
        own = self._own(rows)
        batch = self.batches.validation(own) if own else None
        share = partial(self._share, batch, own, len(rows))
        if not self.tokenizer_file:
            return share
        if batch and own not in self._counted and speaks_for_replica(self.stage):
            self._counted[own] = self._text_bytes.of_targets(batch)
        sizes = self._counted.get(own, np.zeros(len(own)))
        return self._by_source(share, len(self.job.data.validation), batch, sizes)

    @cached_property
    def _text_bytes(self) -> TextBytes:
        assert self.tokenizer_file
        return TextBytes.read(self.tokenizer_file)

    def _by_source(
        self, share: HostShare, count: int, rows: Batch | None, terms: NDArray[Any]
    ) -> HostShare:
        sources = rows.sample_ids[:, 0] if rows else np.zeros(0, np.int64)
        length = self.job.data.sequence_length
        length += -length % self.stage.layout.tp
        return lambda: split_by_source(share(), count, sources, terms, length)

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
