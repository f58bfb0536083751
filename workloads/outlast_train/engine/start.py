"""The state that an attempt starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from outlast_api.errors import InputError
from outlast_core.attempt import Attempt, InMemory, Vitals
from outlast_core.data.files import blaming
from outlast_core.output.manifest import CheckpointDamagedError
from outlast_core.peers import PeerUnavailableError
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.storage import StoreUnavailableError
from outlast_train.engine.vitals import excused
from outlast_train.model.initial import initialise
from outlast_train.parallel.stage import Stage
from outlast_train.parallel.waiting import waiting
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import parameter_of
from outlast_train.state.imported import import_weights
from outlast_train.state.load import Wanted, load

_FAILURES = (CheckpointDamagedError, PeerUnavailableError, StoreUnavailableError, InputError)
_MESSAGE_BYTES = 4096


@dataclass(frozen=True)
class Progress:
    step: int = 0
    total_tokens: int = 0


def fill_state(
    attempt: Attempt, stage: Stage, state: dict[str, Tensor], vitals: Vitals
) -> Progress:
    """Returns once every rank has its state."""
    if source := attempt.snapshot or attempt.checkpoint:
        with _together(stage):
            return _load(source, stage, state, vitals)
    for key, tensor in state.items():
        if tensor is not stage.masters.weights[parameter_of(key)]:
            tensor.zero_()
            vitals.ticks += 1
    load_weights(attempt.job, stage, vitals)
    return Progress()


def load_weights(job: ResolvedJob, stage: Stage, vitals: Vitals) -> None:
    """Fills the master weights with those that the job starts from. Every rank calls this."""
    with _together(stage):
        wanted = {name: _wanted(stage, name, each) for name, each in stage.masters.weights.items()}
        if job.weights:
            with excused(vitals), blaming("spec.model"):
                import_weights(job.weights, job.model, wanted, vitals)
            return
        seed, std = job.training.seed, job.model.init_std
        for name, want in wanted.items():
            initialise(want.tensor, name, want.offsets, want.shape[-1], seed, std)
            vitals.ticks += 1


def _wanted(stage: Stage, name: str, tensor: Tensor) -> Wanted:
    return Wanted(tensor, stage.piece(name).offsets, stage.tensors[name].shape)


def _load(
    source: str | InMemory, stage: Stage, state: dict[str, Tensor], vitals: Vitals
) -> Progress:
    wanted = {key: _wanted(stage, parameter_of(key), tensor) for key, tensor in state.items()}
    with excused(vitals, isinstance(source, str)):
        checkpoint = Checkpoint(source)
    with excused(vitals, checkpoint.needs_store):
        load(checkpoint, wanted, vitals)
    return Progress(checkpoint.manifest.step, checkpoint.manifest.total_tokens)


@contextmanager
def _together(stage: Stage) -> Iterator[None]:
    """Ends once every rank has, and raises on all if one has failed."""
    try:
        yield
    except _FAILURES as error:
        _first_failure(error, stage.device)
        raise
    if failure := _first_failure(None, stage.device):
        raise failure


@waiting()
def _first_failure(own: Exception | None, device: torch.device) -> Exception | None:
    """Tells all ranks of one's failure, which they would otherwise take for a lost node."""
    nobody = dist.get_world_size()
    first = torch.tensor([dist.get_rank() if own else nobody], device=device)
    dist.all_reduce(first, dist.ReduceOp.MIN)
    if first.item() == nobody:
        return None
    # The kind in one byte, and then the text.
    kind = next((index for index, kind in enumerate(_FAILURES) if isinstance(own, kind)), 0)
    content = bytes([kind]) + str(own).encode(errors="replace")[: _MESSAGE_BYTES - 1]
    padded = list(content.ljust(_MESSAGE_BYTES))
    message = torch.tensor(padded, dtype=torch.uint8, device=device)
    dist.broadcast(message, int(first.item()))
    kind, *text = message.tolist()
    return _FAILURES[kind](bytes(text).decode(errors="replace").rstrip())
