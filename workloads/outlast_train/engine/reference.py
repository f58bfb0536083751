"""What DPO needs of its frozen reference: one number for each pair, and the files that keep it."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from outlast_core import storage
from outlast_core.attempt import Attempt
from outlast_core.data.files import CONCURRENT_READS
from outlast_core.data.samples import SampleId, Samples

FOLDER = "reference"


class Reference:
    """Each pair's log-odds under the job's starting weights, or NaN while that is unknown."""

    def __init__(self, samples: Samples) -> None:
        self._sources = len(samples.training.sizes)
        self._starts = np.cumsum([0, *samples.training.sizes, *samples.validation.sizes])
        self.log_odds = np.full(self._starts[-1], np.nan)

    def known_pairs(self) -> int:
        return int(np.isfinite(self.log_odds).sum())

    def unknown_training_pairs(self) -> int:
        return int(np.isnan(self.log_odds[: self._starts[self._sources]]).sum())

    def numbers(self, ids: Sequence[SampleId], held_out: bool) -> NDArray[np.int64]:
        """The pairs' places in `log_odds`."""
        sources, indices = np.array(ids, np.int64).reshape(-1, 2).T
        return np.asarray(self._starts[sources + held_out * self._sources] + indices)

    def of(self, ids: Sequence[SampleId], held_out: bool) -> NDArray[np.float64]:
        return self.log_odds[self.numbers(ids, held_out)]


class ReferenceFiles:
    """A file is never changed, and its name holds its checksum."""

    def __init__(self, reference: Reference, output: str) -> None:
        self._reference, self._folder = reference, storage.join(output, FOLDER)
        self._count = 0
        self._new_pairs: list[int] = []
        self._new_batches: list[int] = []

    def load(self) -> set[int]:
        """Fills the reference, and returns the batches of which it then has every pair."""
        names = [name for name in storage.names(self._folder) if name.endswith(".safetensors")]
        self._count = len(names)
        with ThreadPoolExecutor(CONCURRENT_READS) as pool:
            contents = list(pool.map(storage.read, map(partial(storage.join, self._folder), names)))
        batches: set[int] = set()
        for name, content in zip(names, contents, strict=True):
            if not name.endswith(_suffix(content)):
                print(f"{self._folder}/{name} is damaged, and is left out", file=sys.stderr)
                continue
            arrays = safetensors.numpy.load(content)
            new = np.isnan(self._reference.log_odds[arrays["pairs"]])
            self._reference.log_odds[arrays["pairs"][new]] = arrays["log_odds"][new]
            batches.update(arrays["batches"].tolist())
        return batches

    def note(self, pairs: NDArray[np.int64], batch: int | None) -> None:
        """All the pairs of a batch, new or not, so that each file stands alone."""
        self._new_pairs += pairs.tolist()
        self._new_batches += [] if batch is None else [batch]

    def save(self) -> None:
        if not self._new_pairs:
            return
        pairs = np.array(self._new_pairs, np.int64)
        arrays = {
            "pairs": pairs,
            "log_odds": self._reference.log_odds[pairs],
            "batches": np.array(self._new_batches, np.int64),
        }
        content = safetensors.numpy.save(arrays)
        storage.write(storage.join(self._folder, f"{self._count:06d}{_suffix(content)}"), content)
        self._count += 1
        self._new_pairs, self._new_batches = [], []


class NodeCopy:
    """All that a job's steps need, with which an attempt can start while the store is down."""

    def __init__(self, reference: Reference, attempt: Attempt) -> None:
        # Other phases may need other pairs.
        key = xxhash.xxh3_64_hexdigest(attempt.job.training.model_dump_json().encode())
        self._reference = reference
        self._path = attempt.scratch / f"reference-{key}" if attempt.scratch else None

    def load(self) -> bool:
        """Returns whether there is one."""
        if not (self._path and self._path.exists()):
            return False
        self._reference.log_odds[:] = np.fromfile(self._path)
        return True

    def save(self) -> None:
        if self._path and not self._path.exists():
            # Lack of room only leaves the next attempt to ask the store.
            with suppress(storage.StoreUnavailableError):
                storage.write(str(self._path), self._reference.log_odds.tobytes())


def _suffix(content: bytes) -> str:
    return f"-{xxhash.xxh3_64_hexdigest(content)}.safetensors"
