"""Settles a job's data at its first start: lists it, checks it and tokenises it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from outlast_api.data_spec import DataSpec, Source
from outlast_api.errors import InputError
from outlast_api.job import PretrainSpec
from outlast_api.model_spec import ModelSpec
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.documents import read_documents
from outlast_core.data.listing import Listing, list_source
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard
from outlast_core.data.tokenizer import JobTokenizer, load_tokenizer
from outlast_core.planning.resolve import resolve_model
from outlast_corpus.parts import split_into_parts
from outlast_corpus.tokenise import tokenise
from outlast_corpus.user_shards import ShardChecker

Progress = Callable[[str], None]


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


def prepare_data(spec: PretrainSpec, progress: Progress) -> PreparedData:
    """Writes OUTPUT/tokens/ and OUTPUT/tokenizer/, once every cheap check has passed. After an
    interruption it keeps the shards that were finished. `progress` runs on the calling thread."""
    length = spec.data.sequence_length
    drafts = _list_sources(spec.data, spec.output, progress)
    texts = [draft for draft in drafts if draft.listing.texts]
    given = [draft for draft in drafts if draft.listing.shards]
    tokenizer = _choose_tokenizer(spec.model, bool(texts), bool(given))
    checker = ShardChecker(resolve_model(spec, tokenizer.info.size if tokenizer else 0).vocab_size)
    tokenizer_files = tokenizer.files() if tokenizer else {}
    _check_room_for_tokenizer(tokenizer_files, spec.output)
    for draft in texts:
        _check_first_document(draft, length)
    for draft in given:
        progress(f"Checking {len(draft.listing.shards):,} token shards of {draft.source.uri}")
        with files.first_reading(f"{draft.path}.uri"):
            draft.shards = checker.check(draft.listing.shards)
        draft.finish(length)
    if tokenizer and texts:
        _tokenise_texts(texts, tokenizer, spec.output, progress)
    sources = [draft.finish(length) for draft in drafts]
    for name, content in tokenizer_files.items():
        storage.write(storage.join(spec.output, "tokenizer", name), content)
    data = PreparedData(
        sequence_length=length,
        mask_between_documents=spec.data.mask_between_documents,
        tokenizer=tokenizer.info if tokenizer else None,
        tokenizer_digests={n: files.new_hash(c).hexdigest() for n, c in tokenizer_files.items()},
        sources=sources[: len(spec.data.sources)],
        validation=sources[len(spec.data.sources) :],
    )
    progress(f"The data has {data.samples:,} training samples of {length:,} tokens")
    return data


def _list_sources(data: DataSpec, output: str, progress: Progress) -> list[_Draft]:
    drafts = []
    for key, sources in ("sources", data.sources), ("validation", data.validation):
        for index, source in enumerate(sources):
            path = f"spec.data.{key}[{index}]"
            with files.first_reading(f"{path}.uri"):
                listing = list_source(source.uri, output)
            if skipped := listing.skipped:
                more = f" and {len(skipped) - 3:,} more" if len(skipped) > 3 else ""
                progress(f"Not data, so left out: {', '.join(skipped[:3])}{more}")
            drafts.append(_Draft(path, source, listing))
    return drafts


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


def _check_room_for_tokenizer(ours: dict[str, bytes], output: str) -> None:
    """The folder may hold only what an interrupted start of this job wrote."""
    folder = storage.join(output, "tokenizer")
    for name in storage.names(folder) if ours else ():
        is_draft = name.startswith(".")
        if not is_draft and (name not in ours or storage.read(f"{folder}/{name}") != ours[name]):
            raise InputError(
                f"spec.output: {folder} already holds {name}, and the job needs that folder for "
                "its own tokenizer. Choose another output."
            )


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
    drafts: list[_Draft], tokenizer: JobTokenizer, output: str, progress: Progress
) -> None:
    digest = files.new_hash(b"".join(tokenizer.files().values())).hexdigest()
    jobs = [split_into_parts(d.path, d.listing.texts, d.source.text_field, digest) for d in drafts]
    parts = tokenise([job for group in jobs for job in group], tokenizer, output, progress)
    for draft, group in zip(drafts, jobs, strict=True):
        draft.parts = [job.record for job in group]
        draft.shards = [shard for job in group for shard in parts[job.name].shards]
