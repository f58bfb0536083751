"""1F1B, for any number of micro-batches of any size. One stage makes it plain accumulation."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from outlast_train.model.decoder import Objective
from outlast_train.model.micro_batch import MicroBatch
from outlast_train.parallel.stage import Stage
from outlast_train.parallel.waiting import waiting

FORWARD, BACKWARD = 1, -1


def one_forward_one_backward(count: int, later_stages: int) -> list[tuple[int, int]]:
    """A stage's passes in order, each as a direction and a micro-batch."""
    passes = []
    for index in range(count + later_stages):
        if index < count:
            passes.append((FORWARD, index))
        if index >= later_stages:
            passes.append((BACKWARD, index - later_stages))
    return passes


def run_passes(stage: Stage, batches: Sequence[MicroBatch], objective: Objective) -> Tensor:
    """The summed loss on the last stage, and zero on the others. Backward too, if grad is on."""
    later_stages = stage.layout.pp - 1 - stage.groups.place.stage
    passes = one_forward_one_backward(len(batches), later_stages)
    training = torch.is_grad_enabled()
    link = _Link(stage)
    loss = torch.zeros((), dtype=torch.float64, device=stage.device)
    in_flight: dict[int, tuple[Tensor | None, Tensor]] = {}
    for direction, index in passes:
        if direction == FORWARD:
            hidden = link.receive(FORWARD, batches[index])
            if hidden is not None:
                hidden.requires_grad_(training)
            output = stage.decoder(hidden, batches[index], objective)
            link.send(FORWARD, output)
            if not later_stages:
                loss += output.detach()
            if training:
                in_flight[index] = hidden, output
        elif training:
            hidden, output = in_flight.pop(index)
            stage.masters.before_backward(last=index == len(batches) - 1)
            output.backward(link.receive(BACKWARD, batches[index]))
            link.send(BACKWARD, None if hidden is None else hidden.grad)
    link.flush()
    return loss


class _Link:
    """Holds each send back until the next receive: neighbours that both sent first would hang."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._waiting: list[dist.P2POp] = []

    def _neighbour(self, direction: int) -> int | None:
        neighbour = self._stage.groups.place.stage + direction
        return neighbour if 0 <= neighbour < self._stage.layout.pp else None

    def send(self, direction: int, tensor: Tensor | None) -> None:
        if (target := self._neighbour(direction)) is not None:
            assert tensor is not None
            group, message = self._stage.groups.stages, tensor.detach().contiguous()
            self._stage.audit.sent(message)
            self._waiting.append(dist.P2POp(dist.isend, message, group=group, group_peer=target))

    def receive(self, direction: int, batch: MicroBatch) -> Tensor | None:
        stage, tensor = self._stage, None
        if (source := self._neighbour(-direction)) is not None:
            shape = batch.tokens.numel() // stage.layout.tp, stage.decoder.architecture.hidden_size
            tensor = torch.empty(shape, dtype=stage.decoder.dtype, device=stage.device)
            group = stage.groups.stages
            self._waiting.append(dist.P2POp(dist.irecv, tensor, group=group, group_peer=source))
        self.flush()
        if tensor is not None:
            stage.audit.received(tensor)
        return tensor

    def flush(self) -> None:
        if self._waiting:
            with waiting():
                for work in dist.batch_isend_irecv(self._waiting):
                    work.wait()
            self._waiting = []
