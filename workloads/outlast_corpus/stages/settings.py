"""What a user can set, in a corpus file and on the command line alike."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from outlast_api.schema import Count, Location, Natural, Number, Section, Text, field_error

Format = Literal["jsonl", "parquet"]
Kind = Literal["auto", "text", "code", "math"]
Share = Annotated[Number, Field(ge=0, le=1)]

ANY_LANGUAGE = "any"
BEGIN_TOKEN, END_TOKEN = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"


class DedupSettings(Section):
    near: StrictBool = True
    threshold: Annotated[Number, Field(ge=0.5, le=0.95)] = 0.8
    """The Jaccard similarity from which a document is a near copy."""
    passages: StrictBool = True
    passage_words: Annotated[Count, Field(ge=10, le=10_000)] = 50


class FilterSettings(Section):
    languages: Annotated[list[Text], Field(min_length=1)] = ["en", "zh"]
    min_words: Natural = 20
    skip_rules: list[Text] = []
    evaluations: list[Location] = []
    model: Location | None = None
    """A fastText classifier."""
    label: Text | None = None
    min_score: Share = 0.5

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and not self.label:
            raise field_error("label", "is required with a model: name its class of good text")
        if self.label and not self.model:
            raise field_error("model", "is required with a label")
        return self


class TokenizerSettings(Section):
    vocab_size: Annotated[Count, Field(ge=288, le=2**20)] = 102_400
    """With the special tokens and the padding."""
    special_tokens: Annotated[list[Text], Field(max_length=4096)] = []
    """Beside those that begin and end a document."""
    sample_megabytes: Count = 1000

    @property
    def specials(self) -> list[str]:
        return list(dict.fromkeys([BEGIN_TOKEN, END_TOKEN, *self.special_tokens]))

    @property
    def learned(self) -> int:
        """The recipe learns 100,000 of 102,400 tokens, which is 125 of 128."""
        return min(self.vocab_size * 125 // 128, self.vocab_size - len(self.specials))

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if self.learned < 256:
            raise field_error("vocabSize", "has no room for 256 bytes and the special tokens")
        return self
