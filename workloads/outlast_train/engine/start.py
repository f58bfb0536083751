"""The state that an attempt starts from."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from outlast_core.attempt import Attempt
from outlast_core.output.manifest import CheckpointDamagedError
from outlast_core.storage import StoreUnavailableError
from outlast_train.model.initial import initialise
from outlast_train.parallel.stage import Stage
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import parameter_of
from outlast_train.state.load import Wanted, load


@dataclass(frozen=True)
class Progress:
    step: int = 0
    total_tokens: int = 0


def fill_state(attempt: Attempt, stage: Stage, state: dict[str, Tensor]) -> Progress:
    if attempt.checkpoint is None:
        seed, std = attempt.job.training.seed, attempt.job.model.init_std
        for name, weight in stage.masters.weights.items():
            columns = stage.tensors[name].shape[-1]
            initialise(weight, name, stage.piece(name).offsets, columns, seed, std)
        return Progress()
    wanted = {}
    for key, tensor in state.items():
        name = parameter_of(key)
        wanted[key] = Wanted(tensor, stage.piece(name).offsets, stage.tensors[name].shape)
    try:
        checkpoint = Checkpoint(attempt.checkpoint)
        load(checkpoint, wanted)
    except (CheckpointDamagedError, StoreUnavailableError) as error:
        _first_failure(error, stage.device)
        raise
    if failure := _first_failure(None, stage.device):
        raise failure
    return Progress(checkpoint.manifest.step, checkpoint.manifest.total_tokens)


def _first_failure(own: Exception | None, device: torch.device) -> Exception | None:
    """Tells all ranks of one's failure, which they would otherwise take for a lost node."""
    nobody = dist.get_world_size()
    first = torch.tensor([dist.get_rank() if own else nobody], device=device)
    dist.all_reduce(first, dist.ReduceOp.MIN)
    if first.item() == nobody:
        return None
    message = [own]
    dist.broadcast_object_list(message, int(first.item()), device=device)
    return message[0]
