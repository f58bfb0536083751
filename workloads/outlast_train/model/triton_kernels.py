"""The Triton kernels behind `fused`. Only a CUDA torch has Triton.

None is compiled for a number of tokens, so a new layout or batch seldom compiles anything.
"""

# A kernel's annotations are Triton's to read, not mypy's.
# mypy: disable-error-code="no-untyped-def,untyped-decorator"

import os

import triton
import triton.language as tl

# Triton warns until this is chosen, and its default is to change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


@triton.jit
def _load(start, places, inside):
    return tl.load(start + places, inside).to(tl.float32)


@triton.jit
def swiglu(gates, ups, results, count, block: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = places < count
    gate = _load(gates, places, inside)
    tl.store(results + places, gate * tl.sigmoid(gate) * _load(ups, places, inside), inside)


@triton.jit
def swiglu_backward(gradients, gates, ups, of_gates, of_ups, count, block: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = places < count
    gate = _load(gates, places, inside)
    sigmoid = tl.sigmoid(gate)
    scaled = _load(gradients, places, inside) * sigmoid
    of_gate = scaled * _load(ups, places, inside) * (1 + gate * (1 - sigmoid))
    tl.store(of_gates + places, of_gate, inside)
    tl.store(of_ups + places, scaled * gate, inside)


@triton.jit(do_not_specialize=["direction", "angles"])
def rotate(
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


@triton.jit
def exponentiate(logits, peaks, sums, width, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    start, peak, total = logits + row * width, tl.load(peaks + row), tl.zeros([block], tl.float32)
    for first in range(0, width, block):
        places = first + tl.arange(0, block)
        powers = tl.where(places < width, tl.exp(_load(start, places, places < width) - peak), 0)
        tl.store(start + places, powers, places < width)
        total += powers
    tl.store(sums + row, tl.sum(total))
