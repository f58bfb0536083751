"""Settles a job's data at its first start: lists it, checks it and tokenises it."""

from dataclasses import dataclass, field, replace
from functools import partial

from outlast_api.data_spec import Source
from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.model_spec import ModelSpec
from outlast_core.data import files
from outlast_core.data.documents import read_documents
from outlast_core.data.listing import Listing
from outlast_core.data.prepared import Part, PreparedData, PreparedSource, Shard
from outlast_core.data.tokenizer import JobTokenizer, load_tokenizer
from outlast_core.planning.resolve import resolve_model
from outlast_core.weights.pinning import Pinned
from outlast_corpus.conversations import prepare_conversations
from outlast_corpus.encoding import encode
from outlast_corpus.job_tokenizer import (
    Inherited,
    check_room_for_tokenizer,
    inherited_from,
    job_tokenizer,
    write_tokenizer,
)
from outlast_corpus.parts import split_into_parts, text_reader
from outlast_corpus.sources import Listed, Progress, list_sources
from outlast_corpus.token_cache import TokenCache
from outlast_corpus.tokenise import reused_tokens, tokenise
from outlast_corpus.user_shards import ShardChecker


@dataclass
class _Draft:
    """A source on its way to being prepared."""

    path: str
    source: Source
    listing: Listing
    shards: list[Shard] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)

    def finish(self, sequence_length: int) -> PreparedSource:
        prepared = PreparedSource(
            field=self.path,
            name=self.source.name,
            weight=self.source.weight,
            shards=self.shards,
            parts=self.parts,
        )
        where = f"{self.path}.uri: {self.source.uri}"
        if not prepared.tokens:
            raise InputError(f"{where} is empty; add documents, or remove the source")
        if not prepared.samples(sequence_length):
            raise InputError(
                f"{where} has {prepared.tokens:,} tokens, and one sample needs "
                f"{sequence_length + 1:,}; add data, or lower spec.data.sequenceLength"
            )
        return prepared


def prepare_data(spec: JobSpec, progress: Progress, origin: Pinned | None = None) -> PreparedData:
    """Writes OUTPUT/tokens/ and OUTPUT/tokenizer/, once every cheap check has passed. After an
    interruption it keeps the shards that were finished. `progress` runs on the calling thread.

    `origin` is the model that the job starts from, if any."""
    if spec.objective != "pretrain":
        return prepare_conversations(spec, progress, origin)
    length = spec.data.sequence_length
    listed = list_sources(spec, progress)
    texts = any(each.listing.texts for each in listed)
    given = any(each.listing.shards for each in listed)
    inherited = inherited_from(origin)
    if inherited and (texts or spec.model.tokenizer or inherited.has_tokenizer):
        tokenizer, tokenizer_files = _inherited_tokenizer(spec.model, inherited)
    else:
        tokenizer = _choose_tokenizer(spec.model, texts, given)
        tokenizer_files = tokenizer.files() if tokenizer else {}
    model = resolve_model(spec, tokenizer.info.size if tokenizer else 0, origin)
    check_room_for_tokenizer(tokenizer_files, spec.output)
    sources, reused = prepare_listed(listed, spec, tokenizer, model.vocab_size, progress)
    data = PreparedData(
        sequence_length=length,
        mask_between_documents=spec.data.mask_between_documents,
        tokenizer=tokenizer.info if tokenizer else None,
        tokenizer_digests=write_tokenizer(tokenizer_files, spec.output),
        sources=sources[: len(spec.data.sources)],
        validation=sources[len(spec.data.sources) :],
        reused_tokens=reused,
    )
    progress(f"The data has {data.samples:,} training samples of {length:,} tokens")
    return data


def prepare_listed(
    listed: list[Listed],
    spec: JobSpec,
    tokenizer: JobTokenizer | None,
    vocab_size: int,
    progress: Progress,
) -> tuple[list[PreparedSource], int]:
    """A PretrainJob's sources, with the number of tokens that were copied from other jobs."""
    length, checker = spec.data.sequence_length, ShardChecker(vocab_size)
    drafts = [_Draft(*each) for each in listed]
    texts = [draft for draft in drafts if draft.listing.texts]
    for draft in texts:
        if not tokenizer:
            raise InputError(
                f"{draft.path}.uri: {draft.source.uri} is text, and the job started on token "
                "shards with no spec.model.tokenizer; give token shards here too"
            )
        _check_first_document(draft, length)
    for draft in (draft for draft in drafts if draft.listing.shards):
        progress(f"Checking {len(draft.listing.shards):,} token shards of {draft.source.uri}")
        with files.first_reading(f"{draft.path}.uri"):
            draft.shards = checker.check(draft.listing.shards)
        draft.finish(length)
    parts = _tokenise_texts(texts, tokenizer, spec, progress) if tokenizer and texts else {}
    return [draft.finish(length) for draft in drafts], reused_tokens(parts)


def _inherited_tokenizer(
    model: ModelSpec, inherited: Inherited
) -> tuple[JobTokenizer | None, dict[str, bytes]]:
    """With its files, which keep the model's chat template."""
    choice = job_tokenizer(model, inherited)
    stop_ids = list(dict.fromkeys([*choice.stop_ids, choice.tokenizer.info.end_id]))
    info = choice.tokenizer.info.model_copy(update={"stop_ids": stop_ids})
    tokenizer = replace(choice.tokenizer, info=info)
    return tokenizer, tokenizer.files(choice.settings.as_config())


def _choose_tokenizer(model: ModelSpec, has_text: bool, has_shards: bool) -> JobTokenizer | None:
    if model.tokenizer:
        return load_tokenizer(model)
    if has_text and has_shards:
        raise InputError(
            "spec.model.tokenizer: the sources have both text and token shards; name the "
            "tokenizer that made the shards"
        )
    if has_text and model.preset and model.as_preset.shape.vocab_size:
        raise InputError(
            f"spec.model.tokenizer: {model.preset} needs a tokenizer for text; name a "
            "tokenizer.json, or `bytes` for one token a byte"
        )
    if has_text:
        return load_tokenizer(model)
    if model.end_token:
        raise InputError(
            "spec.model.endToken: it needs spec.model.tokenizer; set that or remove it"
        )
    return None


def _check_first_document(draft: _Draft, sequence_length: int) -> None:
    """Finds an empty source or a wrong textField before hours are spent on other sources."""
    with files.first_reading(f"{draft.path}.uri"):
        for uri in draft.listing.texts:
            with files.reading(uri) as file:
                documents = read_documents(uri, file, draft.source.text_field)
                if any(any(document) for document in documents):
                    return
    draft.finish(sequence_length)


def _tokenise_texts(
    drafts: list[_Draft], tokenizer: JobTokenizer, spec: JobSpec, progress: Progress
) -> dict[str, Part]:
    digest = files.new_hash(b"".join(tokenizer.files().values())).hexdigest()
    jobs = [
        split_into_parts(d.path, d.listing.texts, text_reader(d.source.text_field), digest)
        for d in drafts
    ]
    every_job = [job for group in jobs for job in group]
    cache = TokenCache.of(spec, tokenizer)
    parts = tokenise(every_job, partial(encode, tokenizer), spec.output, cache, progress)
    for draft, group in zip(drafts, jobs, strict=True):
        draft.parts = [job.record for job in group]
        draft.shards = [shard for job in group for shard in parts[job.name].shards]
    return parts
