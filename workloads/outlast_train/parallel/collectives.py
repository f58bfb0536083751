"""All-gather and reduce-scatter: plain, and audited for FSDP."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, Comm, ReduceScatter

from outlast_train.parallel.audit import Audit
from outlast_train.parallel.waiting import waiting

Meanwhile = Callable[[], None]
"""Work that a collective's result is not needed for."""


def all_gather(
    result: Tensor, own: Tensor, group: dist.ProcessGroup, meanwhile: Meanwhile | None = None
) -> None:
    if own.device.type == "cpu":
        parts = result.view(group.size(), *own.shape).unbind()
        _swap([own] * group.size(), parts, group, meanwhile)
        parts[group.rank()].copy_(own)
    else:
        _run(partial(dist.all_gather_single, result, own, group=group), meanwhile)


def reduce_scatter(
    result: Tensor, terms: Tensor, group: dist.ProcessGroup, meanwhile: Meanwhile | None = None
) -> None:
    if terms.device.type == "cpu":
        parts = terms.view(group.size(), *result.shape).unbind()
        arrivals = [torch.empty_like(result) for _ in parts[1:]]
        arrivals.insert(group.rank(), parts[group.rank()])
        _swap(parts, arrivals, group, meanwhile)
        torch.add(arrivals[0], arrivals[1], out=result)
        for arrival in arrivals[2:]:
            result += arrival
    else:
        _run(partial(dist.reduce_scatter_single, result, terms, group=group), meanwhile)


def _run(collective: Callable[..., Any], meanwhile: Meanwhile | None) -> None:
    if meanwhile:
        under_way = collective(async_op=True)
        meanwhile()
        collective = under_way.wait
    with waiting():
        collective()


def _swap(
    outgoing: Sequence[Tensor],
    incoming: Sequence[Tensor],
    group: dist.ProcessGroup,
    meanwhile: Meanwhile | None,
) -> None:
    """With each other rank. gloo's own collectives copy more, and reduce all parts on all ranks."""
    others = [(group.rank() + ahead) % group.size() for ahead in range(1, group.size())]
    works = [dist.irecv(incoming[other], group=group, group_src=other) for other in others]
    works += [dist.isend(outgoing[other], group=group, group_dst=other) for other in others]
    if meanwhile:
        meanwhile()
    with waiting():
        for work in filter(None, works):
            work.wait()


class _Audited(Comm):
    """FSDP calls these on streams of their own, so on CUDA they overlap with the layers."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AuditedAllGather(_Audited, AllGather):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        self._audit.sent(input_tensor, group.size())
        all_gather(output_tensor, input_tensor, group)
        self._audit.received(output_tensor, group.size())


class AuditedReduceScatter(_Audited, ReduceScatter):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        self._audit.contributed(input_tensor)
        reduce_scatter(output_tensor, input_tensor, group)
        self._audit.reduced(output_tensor)
