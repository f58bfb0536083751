"""A fine-tuning job's conversations and pairs, as the engine takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

SampleId = tuple[int, int]
"""A source, and an index there."""


@dataclass(frozen=True)
class Conversation:
    """At most the job's sequence length, with at least one target."""

    tokens: NDArray[np.int64]
    is_target: NDArray[np.bool_]
    """Whether each token is to be predicted from those before it. The first never is."""


Sample = tuple[Conversation, ...]
"""One conversation for SFT. For DPO the chosen and the rejected, each with the prompt."""


class SampleSet(Protocol):
    """Training or validation data. Any process gets the same samples, in any order."""

    @property
    def sizes(self) -> list[int]:
        """The samples in each source."""

    def lengths(self, ids: Sequence[SampleId]) -> NDArray[np.int64]:
        """Each sample's tokens, over all its conversations, without reading them."""

    def read(self, ids: Sequence[SampleId]) -> list[Sample]: ...


class Samples(Protocol):
    """A pure function of the resolved job."""

    @property
    def training(self) -> SampleSet: ...

    @property
    def validation(self) -> SampleSet: ...

    def training_ids(self, batch: int) -> list[SampleId]:
        """The whole of a global batch. Batches count from 1."""

    def validation_ids(self) -> list[SampleId]:
        """Always the same; none if the job has no validation data."""
