"""Checks a device's arithmetic and memory on whole numbers, whose results are known exactly."""

import numpy as np
import torch
from torch import Tensor

from outlast_core.attempt import CorruptionError
from outlast_train.model.kernels import product, swiglu

# The largest factors whose sums of `_DEPTH` products each type still holds exactly.
_LARGEST_FACTORS = {torch.float32: 511, torch.bfloat16: 2}
_DEPTH = 64
_SIDE = 96


def check_arithmetic(device: torch.device) -> None:
    """Raises CorruptionError with the first wrong result."""
    # Enough work to reach every core or multiprocessor.
    repeats = 4 if device.type == "cpu" else 64
    random = np.random.default_rng(0)
    for dtype, largest in _LARGEST_FACTORS.items():
        left, right = random.integers(-largest, largest + 1, (2, _SIDE, _DEPTH))
        # numpy multiplies integers with none of the code or the units under test.
        known = torch.tensor(left @ right.T, device=device).to(dtype).repeat(repeats, repeats)
        rows, columns = (
            torch.tensor(factor, device=device).to(dtype).repeat(repeats, 1)
            for factor in (left, right)
        )
        _expect(f"a matrix product in {dtype}", product(rows, columns.T), known)
        transposed = product(rows.T.contiguous().T, columns.T.contiguous())
        _expect(f"a transposed matrix product in {dtype}", transposed, known)
    _check_elements(device, repeats * 2**16)


def _check_elements(device: torch.device, count: int) -> None:
    whole = torch.arange(count, device=device) % 2**11
    values = whole.float()
    _expect("a multiplication", values * values, (whole * whole).float())
    _expect("a division", (whole * 7).float() / torch.full_like(values, 7), values)
    _expect("a sum", values.view(-1, 2**11).sum(1), values.new_tensor(2**10 * (2**11 - 1)))
    # On a GPU this also shows that Triton can compile. The gate's sigmoid rounds to 1.
    _expect("SwiGLU", swiglu(torch.full_like(values, 64), values), values * 64)
    for pattern in (0x55, 0xAA):
        memory = torch.full((16 * count,), pattern, dtype=torch.uint8, device=device)
        _expect("a copy in memory", memory.clone(), memory.new_tensor(pattern))


def _expect(operation: str, found: Tensor, known: Tensor) -> None:
    known = known.expand_as(found)
    wrong = found != known
    if wrong.any():
        raise CorruptionError(
            f"{operation} on {found.device} gave {found[wrong][0].item():.9g} for "
            f"{known[wrong][0].item():.9g}, with {int(wrong.sum()):,} of {wrong.numel():,} wrong"
        )
