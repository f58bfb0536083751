"""Prepares the conversations of an SFTJob, or the pairs of a DPOJob."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.model_spec import ModelSpec
from outlast_api.training_spec import SAMPLE_NAMES
from outlast_core.data import files
from outlast_core.data.chat.encoder import ChatEncoder, Result
from outlast_core.data.chat.examples import Entry, check_name, read_entries
from outlast_core.data.chat.layouts import conversation_of, pair_of
from outlast_core.data.chat.outcomes import CUTS, MEANINGS
from outlast_core.data.chat.stored import STORED_TYPE, stored_form
from outlast_core.data.chat.unread import unread_remark
from outlast_core.data.prepared import Part, PreparedData, PreparedSource, Tally
from outlast_core.planning.resolve import resolve_model
from outlast_core.planning.source_keys import Named
from outlast_core.weights.pinning import Pinned
from outlast_corpus.encoding import Encoded
from outlast_corpus.job_tokenizer import (
    Inherited,
    check_room_for_tokenizer,
    inherited_from,
    job_tokenizer,
    write_tokenizer,
)
from outlast_corpus.parts import Reader, split_into_parts
from outlast_corpus.sources import Listed, Progress, list_sources
from outlast_corpus.token_cache import TokenCache
from outlast_corpus.tokenise import reused_tokens, tokenise

CHUNK_BYTES = 2**18
CHUNK_RECORDS = 512
# Raise it when the same files would give other chunks or tokens.
_REVISION = 3
_LAYOUTS = {"sft": conversation_of, "dpo": pair_of}


def prepare_conversations(spec: JobSpec, progress: Progress, origin: Pinned | None) -> PreparedData:
    sources, length = list_conversations(spec, progress), spec.data.sequence_length
    with open_encoder(spec.model, inherited_from(origin)) as encoder:
        tokenizer = encoder.tokenizer
        resolve_model(spec, tokenizer.info.size, origin)
        contents = tokenizer.files(encoder.settings.as_config())
        check_room_for_tokenizer(contents, spec.output)
        prepared, reused = encode_sources(sources, spec, encoder, progress)
    data = PreparedData(
        sequence_length=length,
        tokenizer=tokenizer.info.model_copy(update={"stop_ids": encoder.stop_ids}),
        tokenizer_digests=write_tokenizer(contents, spec.output),
        sources=prepared[: len(spec.data.sources)],
        validation=prepared[len(spec.data.sources) :],
        reused_tokens=reused,
    )
    progress(f"The data has {data.samples:,} training {SAMPLE_NAMES[spec.objective]}")
    return data


def encode_sources(
    sources: list[Listed], spec: JobSpec, encoder: ChatEncoder, progress: Progress
) -> tuple[list[PreparedSource], int]:
    """With the number of tokens that were copied from other jobs."""
    length = spec.data.sequence_length
    reader = Reader(
        [_REVISION, spec.objective, length, encoder.stop_ids],
        partial(read_entries, layout=_LAYOUTS[spec.objective]),
        chunks,
    )
    contents = encoder.tokenizer.files(encoder.settings.as_config())
    digest = files.new_hash(b"".join(contents.values())).hexdigest()
    jobs = [split_into_parts(s.path, s.listing.texts, reader, digest) for s in sources]
    every_job = [job for group in jobs for job in group]
    cache = TokenCache.of(spec, encoder.tokenizer)
    parts = tokenise(every_job, partial(_encode, encoder, length), spec.output, cache, progress)
    prepared = [
        _finish(source, {job.record: parts[job.name] for job in group}, progress)
        for source, group in zip(sources, jobs, strict=True)
    ]
    return prepared, reused_tokens(parts)


def list_conversations(
    spec: JobSpec, progress: Progress, wanted: Iterable[Named] | None = None
) -> list[Listed]:
    """Finds an empty source or wrong fields before time is spent on other sources."""
    sources = list_sources(spec, progress, wanted)
    for source in sources:
        with files.first_reading(f"{source.path}.uri"):
            for uri in (*source.listing.texts, *(f"{s}.bin" for s in source.listing.shards)):
                check_name(uri)
        with closing(entries_of(source, spec)) as entries:
            if next(entries, None) is None:
                where = f"{source.path}.uri: {source.source.uri}"
                raise InputError(f"{where} is empty; add records, or remove the source")
        with files.first_reading(f"{source.path}.uri"):
            remark = unread_remark(next(iter(source.listing.texts)), _LAYOUTS[spec.objective])
        if remark:
            progress(f"{source.source.name or source.path}: {remark}")
    return sources


def entries_of(source: Listed, spec: JobSpec) -> Generator[Entry]:
    with files.first_reading(f"{source.path}.uri"):
        for uri in source.listing.texts:
            with files.reading(uri) as file:
                yield from read_entries(uri, file, _LAYOUTS[spec.objective])


def open_encoder(model: ModelSpec, inherited: Inherited | None) -> ChatEncoder:
    return ChatEncoder(*job_tokenizer(model, inherited), "spec.model.chatTemplate")


def chunks(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    chunk: list[Entry] = []
    size = 0
    for entry in entries:
        chunk.append(entry)
        size += len(entry.example)
        if size >= CHUNK_BYTES or len(chunk) >= CHUNK_RECORDS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def tally_of(entries: list[Entry], results: list[Result]) -> Tally:
    firsts: dict[str, str] = {}
    for entry, result in zip(entries, results, strict=True):
        if result.outcome:
            firsts.setdefault(result.outcome, f"{entry.place}: {result.detail}".removesuffix(": "))
    return Tally(counts=Counter(r.outcome for r in results if r.outcome), firsts=firsts)


def described(tally: Tally) -> list[str]:
    return [
        f"{count:,} {'cut' if reason in CUTS else 'dropped'} as {reason} ({MEANINGS[reason]}), "
        f"first at {tally.firsts[reason]}"
        for reason, count in tally.counts.items()
    ]


def _encode(encoder: ChatEncoder, length: int, chunk: list[Entry]) -> Encoded:
    results = encoder.encode(chunk, length)
    stored = [stored_form(conversation) for result in results for conversation in result.sample]
    return Encoded(
        ids=np.concatenate([np.empty(0, STORED_TYPE), *stored]),
        document_ends=np.cumsum([len(ids) for ids in stored], dtype=np.int64),
        samples=sum(bool(result.sample) for result in results),
        tally=tally_of(chunk, results),
    )


def _finish(listed: Listed, parts: dict[str, Part], progress: Progress) -> PreparedSource:
    """`parts` are by where they are recorded."""
    tally = sum((part.tally for part in parts.values()), Tally())
    shards = [shard for part in parts.values() for shard in part.shards if shard.samples]
    if not shards:
        raise InputError(
            f"{listed.path}.uri: {listed.source.uri} has nothing to train on: "
            + "; ".join(described(tally))
        )
    for line in described(tally):
        progress(f"{listed.source.name or listed.path}: {line}")
    return PreparedSource(
        field=listed.path,
        name=listed.source.name,
        weight=listed.source.weight,
        shards=shards,
        parts=list(parts),
        dropped={reason: count for reason, count in tally.counts.items() if reason not in CUTS},
        cut={reason: count for reason, count in tally.counts.items() if reason in CUTS},
    )
