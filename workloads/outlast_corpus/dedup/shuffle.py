"""Brings rows of equal key together through files, in groups of bounded size.

A run is a file of rows in the order of six bits of their keys. A bucket that is too large over all
runs is split again by the next six, so the reads grow in step with the rows, and not as a square.
Rows of one key stay in the order of the runs.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast_core import storage
from outlast_core.data import files
from outlast_corpus.stages.stage import Stage

type Rows = NDArray[np.void]

LEAST_GROUP_ROWS, _MOST_GROUP_ROWS = 2**17, 2**21
_GROUPS = 32
_BITS = 6
_BUCKETS = 2**_BITS


class Run(NamedTuple):
    uri: str
    edges: list[int]
    """Each bucket's first row, and then the end."""


class Slice(NamedTuple):
    uri: str
    start: int
    stop: int


type Group = list[Slice]


def write_run(uri: str, rows: Rows, level: int = 0) -> Run:
    buckets = (rows["key"] << np.uint64(level * _BITS) >> np.uint64(64 - _BITS)).astype(np.uint8)
    if len(rows):
        storage.write(uri, rows.take(buckets.argsort(kind="stable")).tobytes())
    return Run(uri, [0, *np.bincount(buckets, minlength=_BUCKETS).cumsum().tolist()])


def read_group(group: Group, dtype: np.dtype[Any]) -> Rows:
    def read(part: Slice) -> bytes:
        return storage.read(part.uri, part.start * dtype.itemsize, part.stop * dtype.itemsize)

    if storage.is_local(group[0].uri):
        return np.frombuffer(b"".join(map(read, group)), dtype)
    with ThreadPoolExecutor(files.CONCURRENT_READS) as pool:
        return np.frombuffer(b"".join(pool.map(read, group)), dtype)


def by_key(rows: Rows) -> tuple[Rows, NDArray[np.intp]]:
    """The rows in order of key, and for each the first that has its key."""
    rows = rows.take(rows["key"].argsort(kind="stable"))
    is_first = np.append(True, rows["key"][1:] != rows["key"][:-1])
    return rows, np.flatnonzero(is_first)[is_first.cumsum() - 1]


def gather(
    stage: Stage, name: str, runs: list[Run], dtype: np.dtype[Any], key_bits: int = 64
) -> list[Group]:
    """A key is in one group. The exception is a key of all 64 bits with too many rows for that:
    each of its groups starts with its first row."""
    total = sum(run.edges[-1] for run in runs)
    limit = min(max(total // _GROUPS, LEAST_GROUP_ROWS), _MOST_GROUP_ROWS)
    groups: list[Group] = []
    families = [runs]
    for level in count(1):
        found = [group for family in families for group in _groups(family, limit)]
        groups += [group for group in found if _size(group) <= limit]
        large = [group for group in found if _size(group) > limit]
        if not large or level * _BITS >= key_bits:
            break
        chunks = [list(_chunks(group, limit)) for group in large]
        tasks = [
            partial(_split, chunk, dtype, f"{stage.work}/{name}-{level}/{number}", level)
            for number, chunk in enumerate(chunk for some in chunks for chunk in some)
        ]
        written = iter(stage.step(f"sorting {name}, pass {level}", tasks, Run))
        families = [[next(written) for _ in some] for some in chunks]
    if key_bits < 64:
        return groups + large
    for (uri, start, stop), *others in large:
        rest = _chunks([Slice(uri, start + 1, stop), *others], limit)
        groups += [[Slice(uri, start, start + 1), *chunk] for chunk in rest]
    return groups


def _groups(runs: list[Run], limit: int) -> Iterator[Group]:
    """Only a single bucket can be over the limit."""
    edges = np.sum([np.zeros(_BUCKETS + 1, int), *(run.edges for run in runs)], axis=0)
    first = 0
    for stop in range(1, _BUCKETS + 1):
        if stop == _BUCKETS or edges[stop + 1] - edges[first] > limit:
            slices = (Slice(run.uri, run.edges[first], run.edges[stop]) for run in runs)
            if group := [each for each in slices if each.start < each.stop]:
                yield group
            first = stop


def _size(group: Group) -> int:
    return sum(each.stop - each.start for each in group)


def _chunks(group: Group, limit: int) -> Iterator[Group]:
    chunk: Group = []
    room = limit
    for uri, start, stop in group:
        while start < stop:
            taken = min(room, stop - start)
            chunk.append(Slice(uri, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield chunk
                chunk, room = [], limit
    if chunk:
        yield chunk


def _split(group: Group, dtype: np.dtype[Any], uri: str, level: int) -> Run:
    return write_run(uri, read_group(group, dtype), level)
