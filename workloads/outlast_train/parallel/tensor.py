"""Tensor and sequence parallelism.

Peers each hold a slice of every matrix, as a plain tensor, so the model's kernels run unchanged.
Between the blocks each peer holds a run of the tokens.
"""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from outlast_train.model.attention import Attention
from outlast_train.model.decoder import Decoder, FeedForward, Norm
from outlast_train.model.vocabulary import Embedding, Head, VocabularyShare
from outlast_train.parallel.collectives import all_gather, reduce_scatter
from outlast_train.parallel.pieces import peer_share
from outlast_train.parallel.waiting import waiting


def split_dim(name: str, parameter: Tensor) -> int | None:
    if parameter.ndim == 1 and not name.endswith("_bias"):
        return None
    return 1 if name.endswith((".output", ".down")) else 0


def _exchange(hidden: Tensor, group: dist.ProcessGroup, gather: bool) -> Tensor:
    tokens = len(hidden) * group.size() if gather else len(hidden) // group.size()
    result = hidden.new_empty(tokens, hidden.shape[1])
    (all_gather if gather else reduce_scatter)(result, hidden.contiguous(), group)
    return result


class _Exchange(torch.autograd.Function):
    """Gathers all tokens, or sums and scatters them. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: dist.ProcessGroup, gather: bool) -> Tensor:
        ctx.group, ctx.gather = group, gather
        return _exchange(hidden, group, gather)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _exchange(gradient, ctx.group, not ctx.gather), None, None


def split_among_peers(decoder: Decoder, group: dist.ProcessGroup) -> None:
    """Narrows a decoder on the meta device to this peer's slices."""
    peer, peers = group.rank(), group.size()
    for name, parameter in list(decoder.named_parameters()):
        if (dim := split_dim(name, parameter)) is not None:
            share = peer_share(parameter.shape[dim], peer, peers)
            owner, _, attribute = name.rpartition(".")
            narrow = parameter.new_empty(parameter.narrow(dim, 0, len(share)).shape)
            setattr(decoder.get_submodule(owner), attribute, nn.Parameter(narrow))

    def gather(_module: nn.Module, _inputs: tuple[Any, ...], output: Tensor) -> Any:
        return _Exchange.apply(output, group, True)

    def scatter(_module: nn.Module, _inputs: tuple[Any, ...], output: Tensor) -> Any:
        return _Exchange.apply(output, group, False)

    @waiting()
    def combine(tensor: Tensor, how: Literal["max", "sum"]) -> None:
        dist.all_reduce(tensor, dist.ReduceOp.MAX if how == "max" else dist.ReduceOp.SUM, group)

    size = decoder.architecture.vocab_size
    vocabulary = VocabularyShare(-(-size // peers), peer_share(size, peer, peers).start, combine)
    for module in decoder.modules():
        if isinstance(module, Norm):
            module.register_forward_hook(gather)
        if isinstance(module, Attention | FeedForward | Embedding):
            module.register_forward_hook(scatter)
        if isinstance(module, Embedding | Head):
            module.share = vocabulary


def sum_among_peers(gradients: list[Tensor], group: dist.ProcessGroup) -> None:
    """A norm sees only its peer's tokens or heads, so its gradient is a partial sum until this."""
    sizes = [len(gradient) for gradient in gradients]
    if any(sizes):
        total = torch.cat(gradients)
        with waiting():
            dist.all_reduce(total, group=group)
        torch._foreach_copy_(gradients, total.split(sizes))
