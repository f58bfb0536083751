"""CUDA kernels that make one trip to memory and compute in fp32. Only a CUDA torch has Triton.

None is compiled for a number of tokens, so a new layout or batch seldom compiles anything.
"""

# A kernel's annotations are Triton's to read, not mypy's.
# mypy: disable-error-code="no-untyped-def,untyped-decorator"

import os

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton warns until this is chosen, and its default is to change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

_BLOCK = 2048


@triton.jit
def _load(start, places, inside):
    return tl.load(start + places, inside).to(tl.float32)


@triton.jit
def _swiglu(gates, ups, results, count, block: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = places < count
    gate = _load(gates, places, inside)
    tl.store(results + places, gate * tl.sigmoid(gate) * _load(ups, places, inside), inside)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up, count = gate.contiguous(), up.contiguous(), gate.numel()
    result = torch.empty_like(gate)
    _swiglu[triton.cdiv(count, _BLOCK),](gate, up, result, count, _BLOCK)
    return result


@triton.jit
def _swiglu_backward(gradients, gates, ups, of_gates, of_ups, count, block: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = places < count
    gate = _load(gates, places, inside)
    sigmoid = tl.sigmoid(gate)
    scaled = _load(gradients, places, inside) * sigmoid
    of_gate = scaled * _load(ups, places, inside) * (1 + gate * (1 - sigmoid))
    tl.store(of_gates + places, of_gate, inside)
    tl.store(of_ups + places, scaled * gate, inside)


def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    inputs, count = [each.contiguous() for each in (gradient, gate, up)], gate.numel()
    results = torch.empty_like(inputs[0]), torch.empty_like(inputs[0])
    _swiglu_backward[triton.cdiv(count, _BLOCK),](*inputs, *results, count, _BLOCK)
    return results


@triton.jit(do_not_specialize=["direction", "angles"])
def _rotate(
    tokens,
    cosines,
    sines,
    results,
    direction,
    angles,
    heads,
    half: tl.constexpr,
    span: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head, across = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, span)[None, :]
    places, inside = (token * heads + head) * 2 * half + across, (head < heads) & (across < half)
    first, second = _load(tokens, places, inside), _load(tokens, places + half, inside)
    angle = (token % angles * 2 + 1) * half + across
    cos, sin = _load(cosines, angle, across < half), _load(sines, angle, across < half) * direction
    tl.store(results + places, first * cos - second * sin, inside)
    tl.store(results + places + half, second * cos + first * sin, inside)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Heads are (rows, length, heads, size), and the tables (rows or 1, length, 1, size)."""
    rows, length, count, size = heads.shape
    tensors = [each.contiguous() for each in (heads, cos, sin)]
    result = torch.empty_like(tensors[0])
    sizes = cos.numel() // size, count, size // 2, triton.next_power_of_2(size // 2)
    _rotate[rows * length, triton.cdiv(count, 16)](*tensors, result, direction, *sizes)
    return result


@triton.jit
def _exponentiate(logits, peaks, sums, width, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    start, peak, total = logits + row * width, tl.load(peaks + row), tl.zeros([block], tl.float32)
    for first in range(0, width, block):
        places = first + tl.arange(0, block)
        powers = tl.where(places < width, tl.exp(_load(start, places, places < width) - peak), 0)
        tl.store(start + places, powers, places < width)
        total += powers
    tl.store(sums + row, tl.sum(total))


def exponentiate(logits: Tensor, peaks: Tensor) -> Tensor:
    sums = torch.empty_like(peaks)
    _exponentiate[len(logits),](logits, peaks, sums, logits.shape[1], 2 * _BLOCK, num_warps=8)
    return sums
