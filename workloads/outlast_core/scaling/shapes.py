"""A concrete shape for a model scale."""

import math
from collections.abc import Iterator

from outlast_api.model_spec import Shape
from outlast_core.planning.scaling_laws import layer_scale

# Four widths to a doubling, among which are all those of the paper's shapes.
_WIDTHS = (8, 12, *(step << shift for shift in range(2, 15) for step in (4, 5, 6, 7)))
_MOST_LAYERS = 1024
# The loss depends far more on the scale than on the proportions.
_WEIGHT_OF_SCALE = 6


def shape_near(scale: float, sequence_length: int) -> Shape:
    """With full multi-head attention, as the paper's M assumes."""

    def misfit(sizes: tuple[int, int]) -> float:
        layers, width = sizes
        off = math.log(layers * layer_scale(width, sequence_length) / scale)
        return _WEIGHT_OF_SCALE * abs(off) + abs(math.log(layers / _usual_layers(width)))

    layers, width = min(_neighbours(scale, sequence_length), key=misfit)
    multiple = min(max(2 ** (width.bit_length() - 5), 4), 256)
    return Shape.model_construct(
        layers=layers,
        hidden_size=width,
        heads=_heads(width),
        ffn_size=math.ceil(8 * width / 3 / multiple) * multiple,
    )


def _neighbours(scale: float, sequence_length: int) -> Iterator[tuple[int, int]]:
    for width in _WIDTHS:
        layers = scale / layer_scale(width, sequence_length)
        for whole in math.floor(layers), math.ceil(layers):
            yield min(max(whole, 1), _MOST_LAYERS), width


def _usual_layers(width: int) -> float:
    """Through the paper's 8 layers at a width of 512, and its 40 at 5,120."""
    return float(8 * (width / 512) ** 0.7)


def _heads(width: int) -> int:
    if width >= 256:
        return width // (128 if width >= 2048 else 64)
    return 4 if width >= 64 else 2
