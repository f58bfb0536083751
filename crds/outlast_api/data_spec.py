"""`spec.data`: where the samples come from."""

from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from outlast_api.schema import Count, Location, Number, Section, Text, field_error

MAX_SOURCES = 256
WEIGHTED_ALIKE = "give a weight for every source or for none"


class Source(Section):
    """Documents or token shards; for SFTJob conversations, and for DPOJob pairs."""

    uri: Location
    """A file, folder or glob, as a path or any fsspec URI. A relative path starts at the job
    file's folder."""
    name: Text | None = None
    """A label for messages."""
    weight: Annotated[Number, Field(gt=0)] | None = None
    """This source's share of the samples, relative to the others. Give it for every source or
    for none. Default: by size."""
    text_field: Text = "text"
    """PretrainJob only. The key or column that holds a document, in JSON lines and Parquet."""


def check_weights(key: str, sources: list[Source]) -> None:
    bare = [index for index, source in enumerate(sources) if source.weight is None]
    if 0 < len(bare) < len(sources):
        raise field_error(f"{key}[{bare[0]}].weight", WEIGHTED_ALIKE)


class DataSpec(Section):
    """What the model trains on."""

    sources: Annotated[list[Source], Field(min_length=1, max_length=MAX_SOURCES)]
    """The training data."""
    validation: Annotated[list[Source], Field(max_length=MAX_SOURCES)] = []
    """Held-out data, on which the validation loss is measured."""
    sequence_length: Annotated[Count, Field(le=1_048_576)] = 4096
    """Tokens in one sample. For SFTJob and DPOJob, the most in one conversation."""
    mask_between_documents: StrictBool = False
    """PretrainJob only. Whether a token attends only to its own document, with positions that
    restart in each. Conversations are always kept apart."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for key, sources in ("sources", self.sources), ("validation", self.validation):
            check_weights(key, sources)
            names = [source.name for source in sources]
            for index, source in enumerate(sources):
                if source.name and source.name in names[:index]:
                    raise field_error(f"{key}[{index}].name", f"{source.name} is used twice")
        return self
