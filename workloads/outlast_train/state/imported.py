"""Fills any pieces of a model from the weights that a job has pinned."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.attempt import Vitals
from outlast_core.data.changes import check_version, vanished
from outlast_core.data.files import CONCURRENT_READS, current_version
from outlast_core.output.manifest import CheckpointDamagedError
from outlast_core.weights import hub
from outlast_core.weights.documents import CONFIG_NAME, is_index, read_index
from outlast_core.weights.source import WeightsSource
from outlast_train.model.decoder import EMBEDDING, HEAD, parameter_shapes
from outlast_train.model.hugging_face import llama_name
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import key_of
from outlast_train.state.load import Wanted, load
from outlast_train.state.published import Located, cut_short, locate_tensors
from outlast_train.state.ranges import is_path

BAND_BYTES = 16 * 2**20

# Old files hold RoPE's frequencies, which `transformers` computes afresh too.
_DERIVED = ".rotary_emb.inv_freq"


def import_weights(
    source: WeightsSource,
    model: Architecture,
    wanted: Mapping[str, Wanted],
    vitals: Vitals | None = None,
) -> None:
    """`wanted` is by parameter. Raises InputError for a file that is wrong, changed or gone."""
    vitals = vitals or Vitals()
    files = _PinnedFiles(source, vitals)
    try:
        if source.kind == "checkpoint":
            files.open(source.entry)
            keyed = {key_of("weight", name): want for name, want in wanted.items()}
            load(Checkpoint(source.uri), keyed, vitals)
        else:
            _Folder(files, model, vitals).fill(wanted)
    except (CheckpointDamagedError, InputError, FileNotFoundError) as error:
        # A file that changed while it was read is the better explanation.
        files.check_opened()
        raise InputError(str(error)) from None
    files.check_opened()


class _PinnedFiles:
    def __init__(self, source: WeightsSource, vitals: Vitals) -> None:
        self.source = source
        self._vitals = vitals
        self._opened: list[str] = []

    def open(self, name: str) -> str:
        """Where this machine reads the file."""
        if self.source.commit:
            return hub.fetch(self.source.uri, self.source.commit, name, self._tick)
        self._opened.append(name)
        return self._checked(name)

    def check_opened(self) -> None:
        for name in self._opened:
            self._checked(name)

    def _tick(self) -> None:
        """A download may take longer than a rank is excused for."""
        self._vitals.ticks += 1

    def _checked(self, name: str) -> str:
        uri = storage.join(self.source.uri, name)
        try:
            check_version(uri, self.source.versions[name], current_version(uri))
        except FileNotFoundError:
            raise vanished(uri) from None
        return uri


class _Folder:
    """Opens only the files that hold a wanted tensor."""

    def __init__(self, files: _PinnedFiles, model: Architecture, vitals: Vitals) -> None:
        self._files, self._model, self._vitals = files, model, vitals
        self._uri, entry = files.source.uri, files.source.entry
        self._contents: dict[str, dict[str, Located]] = {}
        self._index = (
            read_index(files.open(entry))
            if is_index(entry)
            else dict.fromkeys(self._tensors_in(entry), entry)
        )
        known = {llama_name(name) for name in (*parameter_shapes(model), HEAD)}
        for name in self._index:
            if name not in known and not name.endswith(_DERIVED):
                raise InputError(
                    f"{self._uri} holds {name}, which its {CONFIG_NAME} has no use for"
                )

    def fill(self, wanted: Mapping[str, Wanted]) -> None:
        wanted = {name: want for name, want in wanted.items() if want.tensor.numel()}
        tied = wanted.pop(EMBEDDING, None) if self._model.tied_embeddings else None
        self._read([(self._locate(name, want), want) for name, want in wanted.items()])
        if tied:
            self._fill_tied(tied)

    def _fill_tied(self, want: Wanted) -> None:
        """A file may hold the matrix under either name, or under both."""
        names = [name for name in (EMBEDDING, HEAD) if llama_name(name) in self._index]
        first, *others = {self._locate(name, want): None for name in names or [EMBEDDING]}
        self._read([(first, want)])
        for other in others:
            copy = replace(want, tensor=torch.empty_like(want.tensor))
            self._read([(other, copy)])
            if not torch.equal(copy.tensor, want.tensor):
                raise InputError(
                    f"{self._uri} holds an {llama_name(HEAD)} that is not its embedding; "
                    f"set tie_word_embeddings to false in its {CONFIG_NAME}"
                )

    def _tensors_in(self, file: str) -> dict[str, Located]:
        if file not in self._contents:
            uri = self._files.open(file)
            self._contents[file] = locate_tensors(uri, current_version(uri).size)
        return self._contents[file]

    def _locate(self, parameter: str, want: Wanted) -> Located:
        name = llama_name(parameter)
        if name not in self._index:
            raise InputError(f"{self._uri} lacks {name}, which its {CONFIG_NAME} calls for")
        uri = storage.join(self._uri, self._index[name])
        located = self._tensors_in(self._index[name]).get(name)
        if located is None:
            raise InputError(f"{uri} lacks {name}, which the index puts there")
        if located.shape != want.shape:
            raise InputError(
                f"{uri} holds {name} in the shape {list(located.shape)}, "
                f"but {CONFIG_NAME} makes it {list(want.shape)}"
            )
        return located

    def _read(self, pieces: list[tuple[Located, Wanted]]) -> None:
        bands = [band for located, want in pieces for band in _bands(located, want)]
        local = all(is_path(located.uri) for located, _ in pieces)
        pool = ThreadPoolExecutor(1 if local else CONCURRENT_READS, "import")
        try:
            for _ in pool.map(lambda band: _read_band(*band), bands):
                self._vitals.ticks += 1
        finally:
            pool.shutdown(cancel_futures=True)


def _bands(located: Located, want: Wanted) -> Iterator[tuple[Located, int, Tensor]]:
    """Runs of the piece's rows, each with the place of its first value in the stored tensor."""
    rows = max(1, BAND_BYTES // (math.prod(located.shape[1:]) * located.dtype.itemsize))
    first = sum(offset * step for offset, step in zip(want.offsets, located.strides, strict=True))
    for index, target in enumerate(want.tensor.split(rows)):
        yield located, first + index * rows * located.strides[0], target


def _read_band(located: Located, first: int, target: Tensor) -> None:
    strides, size = located.strides, located.dtype.itemsize
    span = 1 + sum((count - 1) * step for count, step in zip(target.shape, strides, strict=True))
    start = located.start + first * size
    content = bytearray(storage.read(located.uri, start, start + span * size))
    if len(content) != span * size:
        raise cut_short(located.uri)
    target.copy_(torch.frombuffer(content, dtype=located.dtype).as_strided(target.shape, strides))
