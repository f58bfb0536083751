"""The operations of a layer, each in the fastest form that its device has."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional


def _prefers_onednn(tensor: Tensor) -> bool:
    """torch gives fp32 products to MKL, which on AMD processors runs at half oneDNN's speed."""
    return (
        tensor.is_cpu
        and tensor.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
    )


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, outside autograd."""
    if _prefers_onednn(left):
        return cast(Tensor, torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], ""))
    return left @ right


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return product(hidden, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        hidden, weight = ctx.saved_tensors
        return product(gradient, weight), product(gradient.T, hidden)


def linear(hidden: Tensor, weight: Tensor) -> Tensor:
    if _prefers_onednn(hidden):
        return cast(Tensor, _Linear.apply(hidden, weight))
    return functional.linear(hidden, weight)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, epsilon)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result = heads * cos
    (first, second), (new_first, new_second) = heads.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result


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
    """RoPE, which pairs a head's two halves. `cos` is as wide as a head, and `sin` half that."""
    return cast(Tensor, _Rotate.apply(heads, cos, sin))
