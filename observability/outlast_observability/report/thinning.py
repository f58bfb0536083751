"""Few enough points for a small page, with every peak and trough still among them."""

from itertools import pairwise

import numpy as np

from outlast_observability.report.steps import Floats, Indices


def extremes(x: Floats, y: Floats, buckets: int) -> Indices:
    """The two ends, and the lowest and highest point in each bucket. `x` must not fall."""
    if len(x) <= 2 * buckets:
        return np.arange(len(x))
    picked = [0, len(x) - 1]
    for start, stop in pairwise(_bounds(x, buckets)):
        part = y[start:stop]
        picked += [start + int(part.argmin()), start + int(part.argmax())]
    return np.unique(picked)


def medians(x: Floats, y: Floats, buckets: int) -> tuple[Floats, Floats]:
    parts = [slice(*bounds) for bounds in pairwise(_bounds(x, buckets))]
    return np.array([x[p].mean() for p in parts]), np.array([np.median(y[p]) for p in parts])


def spaced(x: Floats, distance: float) -> Floats:
    """One of the marks that would be drawn on top of each other."""
    return x[np.unique(x // distance, return_index=True)[1]]


def _bounds(x: Floats, buckets: int) -> list[int]:
    starts = np.searchsorted(x, np.linspace(x[0], x[-1], buckets, endpoint=False))
    return [*np.unique(starts).tolist(), len(x)]
