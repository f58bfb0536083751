"""`outlast corpus build`. Each stage has a folder, and runs again only if its input has changed."""

import json
from dataclasses import replace

from outlast_api.errors import InputError
from outlast_api.schema import Record
from outlast_core import storage
from outlast_corpus.dedup.steps import deduplicate
from outlast_corpus.filtering.steps import Filter
from outlast_corpus.pipeline.corpus_file import Corpus
from outlast_corpus.pipeline.remix import Domain, remix
from outlast_corpus.pipeline.shards import NamedTokenizer, tokenize
from outlast_corpus.pipeline.tokenizer import train_tokenizer
from outlast_corpus.stages.claim import REMOVED, Claim, take
from outlast_corpus.stages.inputs import Input
from outlast_corpus.stages.results import Counts, Writing
from outlast_corpus.stages.stage import Session

_SUMMARIES = REPORT, JOB_BLOCK = "report.json", "data.yaml"


class Report(Record):
    """Each stage's figures are by source."""

    dedup: dict[str, Counts]
    filter: dict[str, Counts]
    tokens: dict[str, int]
    domains: dict[str, Domain]
    job_block: str
    """YAML for a job's `spec`."""


def build(corpus: Corpus, session: Session) -> Report:
    output, choice = corpus.output, corpus.tokenizer
    raw = [
        Input(s.name, s.name, s.text_field, s.kind).found_at(s.uri, output, f"sources[{n}].uri")
        for n, s in enumerate(corpus.sources)
    ]
    # Mistakes in what later stages need should not wait for hours.
    rules = Filter.checked(corpus.filter, output)
    tokenizer = choice.uri and NamedTokenizer.checked(choice.uri, choice.end_token)
    reads = [uri for each in (*raw, rules.evaluations) for uri in each.files]
    take(output, Claim(command="build", results=[]), reads, overwrite=False)
    writing = Writing(corpus.format, corpus.skip_bad_records)
    session = replace(session, before_change=lambda: _remove_summaries(output))

    folder = storage.join(output, "deduplicated")
    copies = deduplicate(raw, folder, corpus.dedup, writing, session)
    unique = _left_of(raw, copies, folder, output)
    junk = rules.run(unique, folder := storage.join(output, "filtered"), writing, session)
    clean = _left_of(unique, junk, folder, output)
    if not tokenizer:
        train_tokenizer(clean, folder := storage.join(output, "tokenizer"), choice, session)
        tokenizer = NamedTokenizer.checked(storage.join(folder, "tokenizer.json"), None)
    counts = tokenize(clean, folder := storage.join(output, "tokens"), tokenizer, session)

    domains, weights = remix(corpus, tokens := _by_name(clean, counts))
    report = Report(
        dedup=_by_name(raw, copies),
        filter=_by_name(unique, junk),
        tokens=tokens,
        domains=domains,
        job_block=_job_block(tokenizer, folder, weights),
    )
    storage.write(storage.join(output, REPORT), report.model_dump_json(indent=2).encode())
    storage.write(storage.join(output, JOB_BLOCK), report.job_block.encode())
    return report


def _remove_summaries(output: str) -> None:
    for name in _SUMMARIES:
        storage.remove(storage.join(output, name))


def _left_of(inputs: list[Input], counts: list[Counts], folder: str, output: str) -> list[Input]:
    left = [
        each.found_at(storage.join(folder, each.folder), storage.join(output, "tokens"), each.name)
        for each, count in zip(inputs, counts, strict=True)
        if count.kept
    ]
    if not left:
        raise InputError(f"no document is left; {storage.join(folder, REMOVED)} says why")
    return left


def _by_name[T](inputs: list[Input], values: list[T]) -> dict[str, T]:
    return {each.name: value for each, value in zip(inputs, values, strict=True)}


def _job_block(tokenizer: NamedTokenizer, folder: str, weights: dict[str, float]) -> str:
    lines = ["model:", f"  tokenizer: {_quoted(tokenizer.uri)}"]
    if tokenizer.end_token:
        lines.append(f"  endToken: {_quoted(tokenizer.end_token)}")
    lines += ["data:", "  sources:"]
    for name, weight in weights.items():
        uri = _quoted(storage.join(folder, name))
        # To four digits, and with no exponent, which YAML 1.1 would read as text.
        number = f"{float(f'{weight:.4g}'):.15f}".rstrip("0").removesuffix(".")
        lines.append(f"    - {{name: {_quoted(name)}, uri: {uri}, weight: {number}}}")
    return "\n".join([*lines, ""])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
