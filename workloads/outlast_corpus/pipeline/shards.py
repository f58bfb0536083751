"""`outlast corpus tokenize`, through the code with which a job tokenises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

from outlast_api.errors import InputError
from outlast_api.model_spec import ModelSpec
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.tokenizer import JobTokenizer, load_tokenizer
from outlast_corpus.encoding import encode
from outlast_corpus.parts import PartJob, split_into_parts, text_reader
from outlast_corpus.sources import Progress
from outlast_corpus.stages.inputs import Input, check_unchanged
from outlast_corpus.stages.stage import Session, Stage
from outlast_corpus.token_cache import TokenCache
from outlast_corpus.tokenise import tokenise


@dataclass(frozen=True)
class NamedTokenizer:
    uri: str
    end_token: str | None
    digest: str = ""

    @classmethod
    def checked(cls, uri: str, end_token: str | None) -> NamedTokenizer:
        contents = cls(uri, end_token).load().files().values()
        return cls(uri, end_token, files.new_hash(b"".join(contents)).hexdigest())

    def load(self) -> JobTokenizer:
        with _without_job_fields():
            model = ModelSpec.model_construct(tokenizer=self.uri, end_token=self.end_token)
            return load_tokenizer(model)


@dataclass
class _Part(PartJob):
    """Its record lies apart, since a job takes a folder of shards only if that holds no JSON."""

    records: str = ""

    @property
    def record(self) -> str:
        return f"{self.records}/{self.name}.json"


def tokenize(
    inputs: list[Input], output: str, tokenizer: NamedTokenizer, session: Session
) -> list[int]:
    """The tokens of each input."""
    stage = Stage("tokenize", inputs, output, {"tokenizer": tokenizer.digest}, session)
    return stage.complete(partial(_steps, stage, tokenizer), list[int])


def _steps(stage: Stage, tokenizer: NamedTokenizer) -> list[int]:
    records = stage.work.removeprefix(storage.join(stage.output, ""))
    parts, owners = list[PartJob](), list[int]()
    for index, each in enumerate(stage.inputs):
        for job in split_into_parts("", each.files, text_reader(each.text_field), ""):
            name = f"{each.folder}/part-{len(parts):06}".lstrip("/")
            parts.append(_Part(name, job.field, job.reader, job.files, records=records))
            owners.append(index)
    if threads := stage.session.workers.local_cores:

        def show(_: str) -> None:
            done, total = sum(p.bytes_read for p in parts), sum(p.size for p in parts)
            stage.show("kilobytes read", done // 1000, total // 1000)

        counts = _tokenise(parts, tokenizer, stage.output, threads, show)
        stage.show("kilobytes read", *[sum(part.size for part in parts) // 1000] * 2)
    else:
        tasks = [partial(_tokenise, [part], tokenizer, stage.output) for part in parts]
        counts = [count for (count,) in stage.step("encoding", tasks, list[int])]
    totals = [0] * len(stage.inputs)
    for owner, count in zip(owners, counts, strict=True):
        totals[owner] += count
    return totals


def _tokenise(
    parts: list[PartJob],
    tokenizer: NamedTokenizer,
    output: str,
    threads: int = 1,
    show: Progress = lambda _: None,
) -> list[int]:
    no_cache = TokenCache(output, [], "", is_named=False)
    with _without_job_fields():
        made = tokenise(parts, partial(encode, _loaded(tokenizer)), output, no_cache, show, threads)
    for part in parts:
        for file in part.files.items():
            check_unchanged(*file)
    return [sum(shard.tokens for shard in made[part.name].shards) for part in parts]


_loaded = lru_cache(1)(NamedTokenizer.load)


@contextmanager
def _without_job_fields() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"^\.uri: |spec\.model\.", "", str(error))) from None
