"""Initial weights: each is a function of the seed, its parameter's name and its position."""

import math

import torch
import xxhash
from torch import Tensor

# SplitMix64's constants, as signed numbers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def initialise(
    piece: Tensor, name: str, offsets: tuple[int, ...], columns: int, seed: int, std: float
) -> None:
    """Fills the piece at `offsets` of a parameter whose last dimension has `columns`."""
    if piece.ndim == 1:
        piece.fill_(0 if name.endswith("_bias") else 1)
        return
    key = xxhash.xxh3_64_intdigest(name.encode(), seed) >> 2
    rows, across = (
        torch.arange(start, start + size, device=piece.device)
        for start, size in zip(offsets, piece.shape, strict=True)
    )
    size = max(1, (2**16 if piece.is_cpu else 2**24) // piece.shape[1])
    for block, starts in zip(piece.split(size), (rows * columns + key).split(size), strict=True):
        block.copy_(_normal(starts[:, None] + across).mul_(std))


def _normal(counters: Tensor) -> Tensor:
    bits = counters.mul_(_STRIDE)
    for shift, factor in _ROUNDS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    # In fp64, so that devices whose erfinv differs in the last bit still round to the same fp32.
    uniform = (bits >> 32).double().add_(0.5).div_(2**31)
    return uniform.erfinv_().mul_(math.sqrt(2))
