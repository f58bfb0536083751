"""The rotary position embedding's frequencies."""

import math

import torch
from torch import Tensor

from outlast_api.architecture import Architecture, LinearScaling


def rope_frequencies(model: Architecture, device: torch.device) -> Tensor:
    size, scaling = model.head_size, model.rope_scaling
    plain = 1 / model.rope_base ** (torch.arange(0, size, 2, device=device) / size)
    if scaling is None:
        return plain
    if isinstance(scaling, LinearScaling):
        return plain / scaling.factor
    turns = scaling.original_max_position_embeddings / (2 * math.pi / plain)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * plain / scaling.factor + kept * plain
