"""A job's data once it is listed, checked and tokenised. Recorded in the output."""

import os
from collections import Counter

from pydantic import Field

from outlast_api.schema import Record
from outlast_core import storage


class TokenizerInfo(Record):
    """The job's tokenizer, kept in `OUTPUT/tokenizer/` as `transformers` loads it."""

    size: int
    begin_id: int | None
    end_id: int
    stop_ids: list[int] = []
    """The tokens that end a reply, the chat template's first. If none, `end_id` does."""


class Version(Record):
    """What a file was when the job first read it."""

    size: int
    stamp: str
    """The store's ETag, or else the time of the last change."""
    digest: str | None = None
    """A hash of the content, if the file was read whole."""


class Shard(Record):
    """A Megatron .bin file and its .idx."""

    prefix: str
    """Their URI without the extension; relative to the output if the job wrote them."""
    tokens: int
    bin: Version
    idx: Version
    samples: int | None = None
    """How many conversations or pairs it holds. None for text, which is cut into samples."""
    longest: int | None = None
    """The tokens in its longest conversation. None for text."""

    @property
    def is_own(self) -> bool:
        return "://" not in self.prefix and not os.path.isabs(self.prefix)

    def files(self, output: str) -> list[tuple[str, Version]]:
        """The .bin and then the .idx."""
        prefix = storage.join(output, self.prefix) if self.is_own else self.prefix
        return [(f"{prefix}.bin", self.bin), (f"{prefix}.idx", self.idx)]


class Tally(Record):
    """The records that were dropped or cut, by reason."""

    counts: dict[str, int] = {}
    firsts: dict[str, str] = {}
    """Where the first is."""

    def __add__(self, later: Tally) -> Tally:
        return Tally(counts=_total([self.counts, later.counts]), firsts=later.firsts | self.firsts)


class Part(Record):
    """A run of text files and their shards. It is a file of its own in `OUTPUT/tokens/`,
    because a source may have millions of files."""

    files: dict[str, Version] = {}
    shards: list[Shard] = []
    chunks: int = 0
    """How many chunks of text the shards hold, which is where tokenising resumes."""
    complete: bool = False
    tally: Tally = Tally.model_construct()
    reused: bool = False
    """Whether its shards are copies of another job's."""


class PreparedSource(Record):
    """One stream of tokens: its shards, end to end."""

    field: str
    """Its place in the spec, such as `spec.data.sources[0]`."""
    key: str = ""
    """What tells it from the job's other sources, wherever the spec names it."""
    later: bool = False
    """Whether it is not in the mix that the run starts with."""
    name: str | None = None
    weight: float | None = None
    shards: list[Shard]
    parts: list[str] = []
    """Where each `Part` of a text source is recorded, relative to the output."""
    dropped: dict[str, int] = {}
    """How many records give no sample, by reason."""
    cut: dict[str, int] = {}
    """How many samples lost a part to the sequence length or the chat template, by reason."""

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    def samples(self, sequence_length: int) -> int:
        if self.shards and self.shards[0].samples is not None:
            return sum(shard.samples or 0 for shard in self.shards)
        # A sample's last target is the first token of the next sample.
        return max(self.tokens - 1, 0) // sequence_length


class PreparedData(Record):
    sequence_length: int
    mask_between_documents: bool = False
    tokenizer: TokenizerInfo | None = None
    tokenizer_digests: dict[str, str] = {}
    """A hash of each file in `OUTPUT/tokenizer/`, by its name."""
    tokenizer_copy: str | None = Field(None, exclude_if=lambda path: path is None)
    """A node's own copy of its tokenizer.json. Never in the output's record."""
    sources: list[PreparedSource] = []
    validation: list[PreparedSource] = []
    reused_tokens: int = 0
    """How many tokens were copied from other jobs' outputs."""

    @property
    def first_sources(self) -> list[PreparedSource]:
        """Those of the mix that the run starts with. They come first in `sources`."""
        return [source for source in self.sources if not source.later]

    @property
    def samples(self) -> int:
        """One epoch."""
        return sum(source.samples(self.sequence_length) for source in self.first_sources)

    @property
    def longest(self) -> int:
        """The tokens in the longest sequence that is trained on."""
        lengths = [shard.longest for source in self.sources for shard in source.shards]
        return max((n or self.sequence_length for n in lengths), default=self.sequence_length)

    @property
    def dropped(self) -> dict[str, int]:
        """Over training and validation data."""
        return _total([source.dropped for source in (*self.sources, *self.validation)])

    @property
    def cut(self) -> dict[str, int]:
        """Over training and validation data."""
        return _total([source.cut for source in (*self.sources, *self.validation)])


def first_weights(sources: list[PreparedSource], sizes: list[int]) -> list[float]:
    """Of the mix that a run starts with. `sizes` are the sources' numbers of samples."""
    return [s.weight or size for s, size in zip(sources, sizes, strict=True) if not s.later]


def labels_of(sources: list[PreparedSource], key: str) -> list[str]:
    """Distinct names: a phase may give a new source the name of one that it replaces."""
    names: list[str] = []
    for index, source in enumerate(sources):
        name = source.name or f"{key}[{index}]"
        names.append(f"{name}[{index}]" if name in names else name)
    return names


def _total(counts: list[dict[str, int]]) -> dict[str, int]:
    return dict(sorted(sum(map(Counter, counts), Counter[str]()).items()))
