"""CORPUS.yaml."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, ValidationError, model_validator

from outlast_api.data_spec import MAX_SOURCES
from outlast_api.errors import InputError
from outlast_api.jobfile import absolute, absolute_pattern, read_small_file
from outlast_api.model_spec import BYTE_TOKENIZER
from outlast_api.overrides import apply_override
from outlast_api.quantities import Tokens
from outlast_api.schema import Location, Number, Section, Text, field_error
from outlast_api.validation import input_error
from outlast_api.yaml_input import read_documents
from outlast_corpus.stages.settings import (
    DedupSettings,
    FilterSettings,
    Format,
    Kind,
    TokenizerSettings,
)


class CorpusSource(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,62}$")]
    """Also that of its folders in the output."""
    uri: Location
    domain: Text | None = None
    """Default: its name."""
    text_field: Text = "text"
    kind: Kind = "auto"


class TokenizerChoice(TokenizerSettings):
    uri: Location | None = None
    """One that exists. Without it, one is trained."""
    end_token: Text | None = None

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if self.uri and self.model_fields_set - {"uri", "end_token"}:
            raise field_error("uri", "names a tokenizer, so remove the settings for training one")
        if self.end_token and not self.uri:
            raise field_error("endToken", "is only for a tokenizer that uri names")
        return self


class Corpus(Section):
    sources: Annotated[list[CorpusSource], Field(min_length=1, max_length=MAX_SOURCES)]
    """Of copies, the one in the earlier source stays."""
    weights: dict[Text, Annotated[Number, Field(gt=0)]] = {}
    """By domain. Default: by size."""
    tokens: Tokens | None = None
    """The length of the run, for the count of repeats. Default: all that there are."""
    dedup: DedupSettings = DedupSettings()
    filter: FilterSettings = FilterSettings()
    tokenizer: TokenizerChoice = TokenizerChoice()
    format: Format | None = None
    skip_bad_records: StrictBool = False
    output: Location

    @property
    def domains(self) -> dict[str, str]:
        """By the name of the source."""
        return {source.name: source.domain or source.name for source in self.sources}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [source.name for source in self.sources]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise field_error(f"sources[{index}].name", f"{name} is used twice")
        domains = dict.fromkeys(self.domains.values())
        for domain in (each for each in self.weights if each not in domains):
            known = ", ".join(domains)
            raise field_error(f"weights.{domain}", f"no source has this domain; there are {known}")
        for domain in (each for each in domains if self.weights and each not in self.weights):
            raise field_error(f"weights.{domain}", "is required: weight every domain, or none")
        return self


def load_corpus(path: Path, overrides: Sequence[str] = ()) -> Corpus:
    """With its local paths made absolute."""
    documents = read_documents(read_small_file(path, "corpus file"), str(path))
    if len(documents) != 1 or not isinstance(given := documents[0], dict):
        raise InputError(f"{path}: expected one mapping, with sources and output")
    for override in overrides:
        given = apply_override(given, override, is_job=False)
    try:
        return _anchored(Corpus.model_validate(given), str(path.parent.resolve()))
    except ValidationError as error:
        raise input_error(error) from None


def anchored_filter(settings: FilterSettings, folder: str) -> FilterSettings:
    evaluations = [absolute_pattern(uri, folder, "evaluations") for uri in settings.evaluations]
    model = settings.model and absolute(settings.model, folder, "model")
    return settings.model_copy(update={"evaluations": evaluations, "model": model})


def anchored_tokenizer(uri: str, folder: str) -> str:
    return uri if uri == BYTE_TOKENIZER else absolute(uri, folder, "tokenizer")


def _anchored(corpus: Corpus, folder: str) -> Corpus:
    changes: dict[str, Any] = {
        "sources": [
            each.model_copy(update={"uri": absolute_pattern(each.uri, folder, f"sources[{n}].uri")})
            for n, each in enumerate(corpus.sources)
        ],
        "filter": anchored_filter(corpus.filter, folder),
        "output": absolute(corpus.output, folder, "output"),
    }
    if uri := corpus.tokenizer.uri:
        update = {"uri": anchored_tokenizer(uri, folder)}
        changes["tokenizer"] = corpus.tokenizer.model_copy(update=update)
    return corpus.model_copy(update=changes)
