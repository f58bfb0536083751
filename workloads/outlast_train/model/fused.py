"""CUDA operations that make one trip to memory and compute in fp32.

For a dry run's tensors, which have no data, they allocate their results and launch nothing.
"""

import math
from importlib.util import find_spec

import torch
from torch import Tensor

if find_spec("triton"):
    from outlast_train.model import triton_kernels

_BLOCK = 2048


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up, count = gate.contiguous(), up.contiguous(), gate.numel()
    result = torch.empty_like(gate)
    if not gate.is_meta:
        triton_kernels.swiglu[math.ceil(count / _BLOCK),](gate, up, result, count, _BLOCK)
    return result


def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    inputs, count = [each.contiguous() for each in (gradient, gate, up)], gate.numel()
    results = torch.empty_like(inputs[0]), torch.empty_like(inputs[0])
    if not gate.is_meta:
        triton_kernels.swiglu_backward[math.ceil(count / _BLOCK),](*inputs, *results, count, _BLOCK)
    return results


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Heads are (rows, length, heads, size), and the tables (rows or 1, length, 1, size)."""
    rows, length, count, size = heads.shape
    tensors = [each.contiguous() for each in (heads, cos, sin)]
    result = torch.empty_like(tensors[0])
    if not heads.is_meta:
        sizes = cos.numel() // size, count, size // 2, 1 << (size // 2 - 1).bit_length()
        grid = rows * length, math.ceil(count / 16)
        triton_kernels.rotate[grid](*tensors, result, direction, *sizes)
    return result


def exponentiate(logits: Tensor, peaks: Tensor) -> Tensor:
    sums, (rows, width) = torch.empty_like(peaks), logits.shape
    if not logits.is_meta:
        triton_kernels.exponentiate[rows,](logits, peaks, sums, width, 2 * _BLOCK, num_warps=8)
    return sums
