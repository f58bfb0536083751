"""Runs a stage's passes, and its transfers beside them. One stage makes it plain accumulation."""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from outlast_core.planning.schedule import Pass
from outlast_train.model.decoder import Objective
from outlast_train.model.micro_batch import MicroBatch
from outlast_train.parallel.stage import Stage
from outlast_train.parallel.timetable import Slot, Transfer, timetable
from outlast_train.parallel.waiting import waiting


def run_passes(stage: Stage, batches: Sequence[MicroBatch], objective: Objective) -> Tensor:
    """The summed loss on the last stage, and zero on the others. Backward too, if grad is on."""
    layout, number, training = stage.layout, stage.groups.place.stage, torch.is_grad_enabled()
    slots, exchanges = timetable(layout, number, len(batches), training)
    chunks, link = layout.chunks_of(number), _Link(stage, batches, exchanges)
    loss = torch.zeros((), dtype=torch.float64, device=stage.device)
    in_flight: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}

    def forward(chunk: int, index: int, hidden: Tensor | None) -> Tensor | None:
        has_head = (number, chunk) == (layout.pp - 1, layout.interleave - 1)
        if hidden is not None:
            hidden.requires_grad_(training)
        output: Tensor = stage.decoder(
            hidden, batches[index], objective if has_head else None, chunks[chunk]
        )
        if training:
            in_flight[chunk, index] = hidden, output
        if has_head:
            loss.add_(output.detach())
        return None if has_head else output

    def backward(chunk: int, index: int, gradient: Tensor | None) -> Tensor | None:
        hidden, output = in_flight.pop((chunk, index))
        stage.masters.before_backward(chunk, last=index == len(batches) - 1)
        output.backward(gradient)
        return None if hidden is None else hidden.grad

    for slot in slots:
        run = backward if slot.work.backward else forward
        link.send(slot.work, run(slot.work.chunk, slot.work.micro_batch, link.receive(slot)))
    link.finish()
    return loss


class _Link:
    """Posts transfers as early as the timetable allows, and waits for them as late."""

    def __init__(
        self,
        stage: Stage,
        batches: Sequence[MicroBatch],
        exchanges: Sequence[tuple[int, list[Transfer]]],
    ) -> None:
        self._stage, self._batches = stage, batches
        self._unposted = deque(exchanges)
        self._posted: deque[tuple[int, list[dist.Work], list[dist.P2POp]]] = deque()
        self._outgoing: dict[Pass, Tensor] = {}
        self._incoming: dict[Pass, tuple[int, Tensor]] = {}

    def send(self, work: Pass, result: Tensor | None) -> None:
        if result is not None:
            self._outgoing[work] = result.detach().contiguous()
            self._stage.audit.sent(self._outgoing[work])

    def receive(self, slot: Slot) -> Tensor | None:
        """What the slot's pass starts from."""
        while self._unposted and self._unposted[0][0] < slot.end:
            self._post()
        arrival, tensor = self._incoming.pop(slot.work, (0, None))
        # Waiting for what was due earlier anyway frees its memory.
        while self._posted and self._posted[0][0] <= max(arrival, slot.start - 1):
            self._wait()
        if tensor is not None:
            self._stage.audit.received(tensor)
        return tensor

    def finish(self) -> None:
        while self._unposted:
            self._post()
        while self._posted:
            self._wait()

    def _post(self) -> None:
        time, transfers = self._unposted.popleft()
        operations = [self._operation(time, transfer) for transfer in transfers]
        # The operations keep their tensors alive.
        self._posted.append((time, dist.batch_isend_irecv(operations), operations))

    def _operation(self, time: int, transfer: Transfer) -> dist.P2POp:
        stage, (source, target) = self._stage, transfer
        group = stage.groups.stages
        if source.stage == stage.groups.place.stage:
            tensor = self._outgoing.pop(source.work)
            return dist.P2POp(dist.isend, tensor, group=group, group_peer=target.stage)
        tokens = self._batches[target.work.micro_batch].tokens.numel() // stage.layout.tp
        shape = tokens, stage.decoder.architecture.hidden_size
        tensor = torch.empty(shape, dtype=stage.decoder.dtype, device=stage.device)
        self._incoming[target.work] = time, tensor
        return dist.P2POp(dist.irecv, tensor, group=group, group_peer=source.stage)

    @waiting()
    def _wait(self) -> None:
        _time, works, _operations = self._posted.popleft()
        for work in works:
            work.wait()
