"""Tensor and sequence parallelism.

Peers each hold a slice of every matrix, as a plain tensor, so the model's kernels run unchanged.
Between the blocks each peer holds a run of the tokens. In the backward pass, the weights' gradients
are computed while the collectives are under way.
"""

from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from outlast_train.model.decoder import Decoder, Layer
from outlast_train.model.kernels import Postponed
from outlast_train.model.vocabulary import VocabularyShare
from outlast_train.parallel.collectives import Meanwhile, all_gather, reduce_scatter
from outlast_train.parallel.pieces import peer_share
from outlast_train.parallel.waiting import waiting


def split_dim(name: str, parameter: Tensor) -> int | None:
    if parameter.ndim == 1 and not name.endswith("_bias"):
        return None
    return 1 if name.endswith((".output", ".down")) else 0


def _exchange(
    hidden: Tensor, group: dist.ProcessGroup, gather: bool, meanwhile: Meanwhile | None = None
) -> Tensor:
    tokens = len(hidden) * group.size() if gather else len(hidden) // group.size()
    result = hidden.new_empty(tokens, hidden.shape[1])
    (all_gather if gather else reduce_scatter)(result, hidden.contiguous(), group, meanwhile)
    return result


class _Exchange(torch.autograd.Function):
    """Gathers all tokens, or sums and scatters them. Each is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, group: dist.ProcessGroup, gather: bool, later: Meanwhile | None
    ) -> Tensor:
        ctx.reverse = group, not gather, later
        return _exchange(hidden, group, gather)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.reverse), None, None, None


def _exchange_output(
    module: nn.Module, group: dist.ProcessGroup, gather: bool, in_backward: Meanwhile | None = None
) -> None:
    module.register_forward_hook(
        lambda _module, _inputs, output: _Exchange.apply(output, group, gather, in_backward)
    )


def _split_layer(layer: Layer, group: dist.ProcessGroup) -> None:
    postponed = layer.attention.postponed = layer.feed_forward.postponed = Postponed()

    def catch_up(leaving: int) -> None:
        while len(postponed) > leaving:
            postponed.popleft()()

    # In the backward pass's order. None may be left when the replicas reduce the layer's gradients.
    _exchange_output(layer.feed_forward, group, gather=False)
    _exchange_output(layer.feed_forward_norm, group, gather=True, in_backward=partial(catch_up, 1))
    _exchange_output(layer.attention, group, gather=False, in_backward=partial(catch_up, 0))
    _exchange_output(layer.attention_norm, group, gather=True, in_backward=partial(catch_up, 0))


def split_among_peers(decoder: Decoder, group: dist.ProcessGroup) -> None:
    """Narrows a decoder on the meta device to this peer's slices."""
    peer, peers = group.rank(), group.size()
    for name, parameter in list(decoder.named_parameters()):
        if (dim := split_dim(name, parameter)) is not None:
            share = peer_share(parameter.shape[dim], peer, peers)
            owner, _, attribute = name.rpartition(".")
            narrow = parameter.new_empty(parameter.narrow(dim, 0, len(share)).shape)
            setattr(decoder.get_submodule(owner), attribute, nn.Parameter(narrow))

    @waiting()
    def combine(tensor: Tensor, how: Literal["max", "sum"]) -> None:
        dist.all_reduce(tensor, dist.ReduceOp.MAX if how == "max" else dist.ReduceOp.SUM, group)

    size = decoder.architecture.vocab_size
    vocabulary = VocabularyShare(-(-size // peers), peer_share(size, peer, peers).start, combine)
    if decoder.embedding is not None:
        decoder.embedding.share = vocabulary
        _exchange_output(decoder.embedding, group, gather=False)
    for layer in decoder.each_layer():
        _split_layer(layer, group)
    if decoder.norm is not None and decoder.head is not None:
        decoder.head.share = vocabulary
        _exchange_output(decoder.norm, group, gather=True)


def sum_among_peers(gradients: list[Tensor], group: dist.ProcessGroup) -> None:
    """A norm sees only its peer's tokens or heads, so its gradient is a partial sum until this."""
    sizes = [len(gradient) for gradient in gradients]
    if any(sizes):
        total = torch.cat(gradients)
        with waiting():
            dist.all_reduce(total, group=group)
        torch._foreach_copy_(gradients, total.split(sizes))
