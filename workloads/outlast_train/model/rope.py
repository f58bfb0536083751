"""The rotary position embedding's frequencies."""

import torch
from torch import Tensor

from outlast_api.architecture import Architecture


def rope_frequencies(model: Architecture, device: torch.device) -> Tensor:
    size = model.head_size
    return 1 / model.rope_base ** (torch.arange(0, size, 2, device=device) / size)
