"""Tells a share's loss apart by source."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outlast_train.engine.share import BySource, Share
from outlast_train.model.micro_batch import on_device


def split_by_source(
    share: Share, count: int, sources: NDArray[Any], terms: NDArray[Any], run: int = 1
) -> Share:
    """The share, with room for the objective to note its terms in, for a job of `count` sources.

    `sources` and `terms` cut the micro-batches' targets, or pairs, into runs of `run`. They give
    each run's source, and what it adds to the loss's divisor. Fillers come last, and are in no run.
    """
    batches, device = share.micro_batches, share.micro_batches[0].tokens.device
    sizes = [len(each.pairs.gains) if each.pairs else each.targets.numel() for each in batches]
    noted = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
    known = np.bincount(sources + count, terms, 2 * count).astype(np.float64, copy=False)
    by_source = BySource(
        known=on_device(known, device),
        sources=on_device(np.ascontiguousarray(sources), device),
        runs=noted.as_strided((len(sources), run), (run, 1)),
    )
    parts = zip(batches, noted.split_with_sizes(sizes), strict=True)
    batches = [replace(batch, log_likelihoods=part) for batch, part in parts]
    return replace(share, micro_batches=batches, by_source=by_source)
