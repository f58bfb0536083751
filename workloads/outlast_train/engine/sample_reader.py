"""A replica's conversations or pairs of a fine-tuning batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from outlast_core.data.samples import Sample, SampleId, Samples
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.workload import CPU_ROW_TOKENS, MICRO_BATCHES_FOR_A_STAGE
from outlast_train.engine.packing import Document, documents_of, pack, size_of, spread
from outlast_train.engine.reference import Reference
from outlast_train.engine.share import HostShare, Share, digest_of
from outlast_train.engine.sources import split_by_source
from outlast_train.model.micro_batch import on_device
from outlast_train.parallel.stage import Stage


@dataclass(frozen=True)
class SampleReader:
    samples: Samples
    job: ResolvedJob
    stage: Stage
    reference: Reference | None
    """For pairs."""

    @cached_property
    def validation_ids(self) -> list[SampleId]:
        return self.samples.validation_ids()

    @property
    def validation_size(self) -> int:
        return len(self.validation_ids)

    def training(self, batch: int) -> HostShare:
        return self._with_reference(self.samples.training_ids(batch), held_out=False)

    def validation(self, rows: range) -> HostShare:
        return self._with_reference(self.validation_ids[rows.start : rows.stop], held_out=True)

    def _with_reference(self, ids: Sequence[SampleId], held_out: bool) -> HostShare:
        log_odds = self.reference.of(ids, held_out) if self.reference else None
        return self.read(ids, held_out, log_odds)

    def read(
        self, ids: Sequence[SampleId], held_out: bool, log_odds: NDArray[np.float64] | None
    ) -> HostShare:
        """This replica's part of `ids`, which has about as many tokens as any other's."""
        source = self.samples.validation if held_out else self.samples.training
        lengths = source.lengths(ids)
        shares = spread(lengths.tolist(), self.stage.layout.dp)
        # In turns: a replica that always had the shortest rows would be taken for a straggler.
        places = shares[(self.stage.groups.place.replica + ids[0][1]) % len(shares)]
        own = [ids[place] for place in places]
        samples = source.read(own) if own else []
        digest = digest_of(zip(places, map(_contents, own, samples, strict=True), strict=True))
        targets = [sum(int(each.is_target.sum()) for each in sample) for sample in samples]
        documents = [documents_of(sample) for sample in samples]
        if self.stage.layout.replicas_keep_step:
            # By the stored lengths, which are all that a replica knows of the others' samples.
            count = max(len(self._rows(lengths[share].tolist())) for share in shares)
            rows = self._rows(lengths[places].tolist())
            rows += [[]] * (count - len(rows))
        else:
            rows = self._rows([size_of(sample) for sample in documents])
        share = partial(self._share, documents, rows, log_odds, places, sum(targets), digest)
        if held_out or (count := len(self.job.data.sources)) < 2:
            return share
        packed = [index for row in rows for index in row]
        sources = np.array([own[index][0] for index in packed], np.int64)
        if log_odds is None:
            sources = sources.repeat([targets[index] for index in packed])
        return lambda: split_by_source(share(), count, sources, np.ones(len(sources)))

    def _share(
        self,
        samples: list[list[Document]],
        rows: list[list[int]],
        log_odds: NDArray[np.float64] | None,
        places: list[int],
        targets: int,
        digest: int,
    ) -> Share:
        tp, device = self.stage.layout.tp, self.stage.device
        micro_batches, pair_places = [], []
        for row in rows:
            reference = None
            if log_odds is not None:
                in_batch = [places[index] for index in row]
                reference = on_device(log_odds[in_batch], device)
                pair_places += in_batch
            micro_batches.append(pack([samples[index] for index in row], tp, device, reference))
        return Share(micro_batches, targets, digest, pair_places)

    def _rows(self, sizes: list[int]) -> list[list[int]]:
        layout = self.stage.layout
        room = layout.micro_batch_size * self.job.data.sequence_length
        if self.stage.device.type == "cpu":
            room = min(room, CPU_ROW_TOKENS)
        room = max(room - room % layout.tp, layout.tp)
        wanted = max(math.ceil(sum(sizes) / room), MICRO_BATCHES_FOR_A_STAGE * (layout.pp - 1))
        return spread(sizes, max(min(wanted, len(sizes)), 1), room)


def _contents(id: SampleId, sample: Sample) -> list[NDArray[np.generic]]:
    arrays = [array for each in sample for array in (each.tokens, each.is_target)]
    return [np.array(id, np.int64), *arrays]
