"""A source's first samples as a job would make them, with nothing written."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, islice
from tempfile import TemporaryDirectory

from outlast_api.chains import Link
from outlast_core.data.chat.encoder import ChatEncoder
from outlast_core.data.prepared import Tally
from outlast_core.data.samples import Conversation, Sample
from outlast_core.data.tokenizer import JobTokenizer
from outlast_core.planning.source_keys import named, training_sources
from outlast_core.weights.config import length_warning
from outlast_core.weights.pinning import Pinned
from outlast_corpus.conversations import (
    chunks,
    entries_of,
    list_conversations,
    open_encoder,
    tally_of,
)
from outlast_corpus.job_tokenizer import Inherited, inherited_from, job_tokenizer, write_tokenizer
from outlast_corpus.sources import Listed, Progress


@dataclass
class Preview:
    source: Listed
    shown: list[tuple[str, Sample]] = field(default_factory=list)
    """Each after its place in a file."""
    records: int = 0
    samples: int = 0
    tokens: int = 0
    targets: int = 0
    tally: Tally = field(default_factory=Tally)


def chain_encoder(link: Link, origin: Pinned | None) -> ChatEncoder:
    """Each job hands its tokenizer and template on, so the earlier ones need not have run."""
    *earlier, last = (job.spec for job in link.lineage)
    inherited = inherited_from(origin)
    with TemporaryDirectory() as scratch:
        for spec in earlier:
            tokenizer, settings, stop_ids = job_tokenizer(spec.model, inherited)
            # A model that is pretrained from scratch has no chat template.
            has_settings = inherited or spec.objective != "pretrain"
            write_tokenizer(tokenizer.files(settings.as_config() if has_settings else {}), scratch)
            inherited = Inherited(spec.output, f"{scratch}/tokenizer", stop_ids)
        return open_encoder(last.model, inherited)


def previews(
    link: Link,
    origin: Pinned | None,
    encoder: ChatEncoder,
    shown: int,
    records: int | None,
    progress: Progress,
) -> Iterator[Preview]:
    """Counts the first `records` of each source, or all."""
    spec, longest = link.job.spec, 0
    held_out = named("spec.data.validation", spec.data.validation).values()
    for source in list_conversations(spec, progress, [*training_sources(spec).values(), *held_out]):
        preview = Preview(source)
        with closing(entries_of(source, spec)) as entries:
            for chunk in chunks(islice(entries, records)):
                results = encoder.encode(chunk, spec.data.sequence_length)
                kept = [
                    (e.place, r.sample) for e, r in zip(chunk, results, strict=True) if r.sample
                ]
                conversations = [conversation for _, sample in kept for conversation in sample]
                preview.shown += kept[: shown - len(preview.shown)]
                preview.records += len(chunk)
                preview.samples += len(kept)
                preview.tokens += sum(len(each.tokens) for each in conversations)
                preview.targets += sum(int(each.is_target.sum()) for each in conversations)
                preview.tally += tally_of(chunk, results)
                if (source.path, source.source) not in held_out:
                    longest = max([longest, *(len(each.tokens) for each in conversations)])
        yield preview
    if origin and (warning := length_warning(origin.model, longest)):
        progress(warning)


def runs(conversation: Conversation, encoder: ChatEncoder) -> list[tuple[str, bool]]:
    return decoded_runs(conversation, encoder.tokenizer)


def decoded_runs(conversation: Conversation, tokenizer: JobTokenizer) -> list[tuple[str, bool]]:
    """The text of each run of tokens, and whether they are targets."""
    decode = tokenizer.backend.decode
    tokens = conversation.tokens.tolist()
    result, start, before = [], 0, 0
    for is_target, run in groupby(conversation.is_target.tolist()):
        end = start + len(list(run))
        # After the run before it, since some decoders drop a space that a text starts with.
        lead = decode(tokens[before:start], skip_special_tokens=False)
        result.append(
            (decode(tokens[before:end], skip_special_tokens=False)[len(lead) :], is_target)
        )
        before, start = start, end
    return result
