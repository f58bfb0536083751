"""The operations of a layer, each in the fastest form that its device has."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from outlast_train.model import fused

_CACHED_VALUES = 2**18
_LOG2_E = math.log2(math.e)
# In fewer multiplications, oneDNN does not win back the cost of a call and of compiling a kernel.
_ONEDNN_LEAST_WORK = 2**22

Postponed = deque[Callable[[], None]]
"""Products that give weights their gradients. Nothing in the backward pass waits for those."""


@cache
def cpu_multiplies_bf16() -> bool:
    onednn = torch.backends.mkldnn.is_available()
    return bool(onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def _mkl_is_fast() -> bool:
    """torch gives it fp32 products and `exp`, but it slows down on processors not from Intel."""
    return "Intel" in torch.cpu.get_capabilities()["cpu_name"]


@cache
def _onednn_is_faster() -> bool:
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and not _mkl_is_fast() and torch.backends.mkldnn.is_available()


def _adds_within_product(factor: Tensor) -> bool:
    return factor.is_cuda or (factor.dtype == torch.float32 and not _onednn_is_faster())


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, outside autograd."""
    if not left.is_cpu or (left.dtype == torch.bfloat16 and cpu_multiplies_bf16()):
        return left @ right
    if left.dtype == torch.bfloat16:
        return product(left.float(), right.float()).bfloat16()
    if left.numel() * right.shape[1] < _ONEDNN_LEAST_WORK or not _onednn_is_faster():
        return left @ right
    if left.is_contiguous():
        return cast(Tensor, torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], ""))
    # A weight's gradient. The call above would first transpose `left`, on one thread.
    factors = left.T.to_mkldnn(), right.to_mkldnn(), left.new_empty(len(left), right.shape[1])
    return torch.mkldnn_linear_backward_weights(*factors, False)[0]


def in_cache(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Runs of the tensors' rows, so short on a CPU that several passes cost one trip to memory."""
    first = tensors[0]
    rows = max(1, _CACHED_VALUES // first[0].numel()) if first.is_cpu else len(first)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def accumulate(total: Tensor | None, part: Tensor) -> Tensor:
    """Sums gradients in fp32, in place. The first part may become the total."""
    if total is None:
        return part.to_dense().float()
    if part.is_sparse or part.dtype == total.dtype:
        return total.add_(part)
    for block, addend in in_cache(total, part):
        block.add_(addend)
    return total


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Adds `left @ right` to an fp32 sum, in place."""
    if not _adds_within_product(left):
        return accumulate(total, product(left, right))
    if left.dtype == torch.float32:
        return left @ right if total is None else total.addmm_(left, right)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def add_to_gradient(
    weight: Tensor, left: Tensor, right: Tensor, pending: Tensor | None = None
) -> Tensor | None:
    """Adds `left @ right` to the weight's fp32 gradient, or if it has none yet, to `pending`.

    Returns what is left for autograd to add.
    """
    if weight.is_leaf and weight.grad is not None and weight.grad.dtype == torch.float32:
        add_product(weight.grad, left, right)
        return None
    return add_product(pending, left, right)


def exponentiate(logits: Tensor, peaks: Tensor) -> Tensor:
    """Replaces each logit with exp(logit - its row's peak), and returns the rows' fp32 sums."""
    if logits.is_cuda:
        return fused.exponentiate(logits, peaks)
    sums = []
    for block, block_peaks in in_cache(logits, peaks):
        exponents = block.float().sub_(block_peaks)
        powers = exponents.exp_() if _mkl_is_fast() else exponents.mul_(_LOG2_E).exp2_()
        sums.append(powers.sum(1, keepdim=True))
        block.copy_(powers)
    return torch.cat(sums)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, postponed: Postponed | None, hidden: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        # Not saved: a recomputation would hand back copies, which have no gradient to add to.
        ctx.weights, ctx.postponed = weights, postponed
        ctx.save_for_backward(hidden)
        return tuple(product(hidden, weight.T) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), weights = ctx.saved_tensors, ctx.weights
        of_hidden = product(gradients[0], weights[0])
        for gradient, weight in zip(gradients[1:], weights[1:], strict=True):
            if _adds_within_product(gradient):
                of_hidden.addmm_(gradient, weight)
            else:
                of_hidden += product(gradient, weight)
        if ctx.postponed is not None:
            ctx.postponed.append(partial(_give_gradients, weights, gradients, hidden))
            return None, of_hidden, *(None for _ in weights)
        pairs = zip(weights, gradients, strict=True)
        return None, of_hidden, *(add_to_gradient(weight, each.T, hidden) for weight, each in pairs)


def _give_gradients(weights: Sequence[Tensor], gradients: Sequence[Tensor], hidden: Tensor) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = add_product(weight.grad, gradient.T, hidden)


def project(
    hidden: Tensor, *weights: Tensor, postponed: Postponed | None = None
) -> tuple[Tensor, ...]:
    """`hidden @ weight.T` for each weight, as one operation that keeps `hidden` once."""
    return cast(tuple[Tensor, ...], _Project.apply(postponed, hidden, *weights))


class _RmsNorm(torch.autograd.Function):
    """torch has no fused RMSNorm for the CPU, but LayerNorm's backward nearly is one."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        values, gain = hidden.float(), weight.float()
        squares: Tensor = torch.linalg.vector_norm(values, dim=1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, gain, scale)
        return (values * scale).mul_(gain).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, gain, scale = ctx.saved_tensors
        gradient, values, mean = gradient.float(), hidden.float(), torch.zeros_like(scale)
        of_hidden, of_gain, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, values, gain.shape, mean, scale, gain, None, (True, True, False)
        )
        # Takes back the term for the mean, which RMSNorm does not subtract.
        of_hidden.add_(scale * (gradient @ gain)[:, None], alpha=1 / len(gain))
        return of_hidden, of_gain, None


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if hidden.is_cpu:
        return cast(Tensor, _RmsNorm.apply(hidden, weight, epsilon))
    return functional.rms_norm(hidden, weight.shape, weight, epsilon)


class _SwiGLU(torch.autograd.Function):
    """Computes the gate's activation again in place of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return fused.swiglu(gate, up) if gate.is_cuda else functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        if gate.is_cuda:
            return fused.swiglu_backward(gradient, gate, up)
        of_gate = torch.ops.aten.silu_backward(gradient, gate).mul_(up)
        return of_gate, functional.silu(gate).mul_(gradient)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return cast(Tensor, _SwiGLU.apply(gate, up))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if heads.is_cuda:
        return fused.rotate(heads, cos, sin, direction)
    first, second = heads.chunk(2, -1)
    return (heads * cos).addcmul_(torch.cat([second, first], -1), sin, value=direction)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(gradient, cos, sin, -1), None, None


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, which pairs the two halves of a head. The first half of `sin` is negated."""
    return cast(Tensor, _Rotate.apply(heads, cos, sin))
