"""`outlast corpus tokenizer`: workers draw a sample, and this process trains on it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import orjson
import xxhash

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_corpus.encoding import chunks
from outlast_corpus.pipeline.vocabulary import train
from outlast_corpus.stages.inputs import Input
from outlast_corpus.stages.pieces import Documents, Piece
from outlast_corpus.stages.settings import TokenizerSettings
from outlast_corpus.stages.splitting import split
from outlast_corpus.stages.stage import Session, Stage


class Trained(NamedTuple):
    size: int
    learned: int
    characters: int
    """In the sample."""


def train_tokenizer(
    inputs: list[Input], output: str, settings: TokenizerSettings, session: Session
) -> Trained:
    stage = Stage("tokenizer", inputs, output, settings.model_dump(), session)
    return stage.complete(partial(_steps, stage, settings), Trained)


def _steps(stage: Stage, settings: TokenizerSettings) -> Trained:
    pieces = split(stage, skip_bad_records=False)
    share = settings.sample_megabytes * 10**6 / max(sum(piece.size for piece in pieces), 1)
    characters = sum(stage.step("sampling", [partial(_sample, p, share) for p in pieces], int))
    if not characters:
        raise InputError("the sample holds no text; add documents, or raise sampleMegabytes")
    tokenizer, learned = train(_batches(stage, pieces), settings)
    stage.show("merging", 1, 1)
    for name, content in tokenizer.files().items():
        storage.write(storage.join(stage.output, name), content)
    return Trained(tokenizer.info.size, learned, characters)


def _sample(piece: Piece, share: float) -> int:
    texts = Documents(piece).texts
    drawn = [text for text in texts if xxhash.xxh3_64_intdigest(text.encode()) < share * 2**64]
    storage.write(f"{piece.uri}.sample", orjson.dumps(drawn))
    return sum(map(len, drawn))


def _batches(stage: Stage, pieces: list[Piece]) -> Iterator[list[str]]:
    for piece in pieces:
        stage.show("counting words", piece.number, len(pieces))
        texts = orjson.loads(storage.read(f"{piece.uri}.sample"))
        for chunk in chunks((text,) for text in texts):
            yield [part.text for part in chunk]
    stage.show("counting words", len(pieces), len(pieces))
    stage.show("merging", 0, 1)
