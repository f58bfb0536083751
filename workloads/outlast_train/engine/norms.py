"""A rank's part of the gradient's squared norm, in all and by layer."""

import numpy as np
import torch
from torch import Tensor

from outlast_train.model.decoder import EMBEDDING
from outlast_train.model.micro_batch import on_device
from outlast_train.parallel.pieces import is_original
from outlast_train.parallel.stage import Stage


class GradientNorms:
    def __init__(self, stage: Stage) -> None:
        self.layers = ["embedding", *map(str, range(sum(stage.layout.stage_layers))), "head"]
        """Of the whole model, in the order of its parameters."""
        place = stage.groups.place
        self._counts = {name: is_original(info, place) for name, info in stage.tensors.items()}
        rows = dict.fromkeys(self.layers, 0)
        for name, weight in stage.masters.weights.items():
            rows[_layer_of(name, place.stage)] += len(weight) if weight.ndim > 1 else 1
        self._rows = on_device(np.array(list(rows.values()), np.int64), stage.device)

    def squared(self, gradients: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The whole, and that of each of `layers`."""
        # Row by row, then in fp64: one fp32 sum over a matrix would depend on how it is split.
        norms = []
        for name, counts in self._counts.items():
            norm = torch.linalg.vector_norm(torch.atleast_2d(gradients[name]), dim=1)
            # A copy adds nothing, unless it is not finite.
            norms.append(norm if counts else norm * 0)
        squares = torch.cat(norms).double().square()
        return squares.sum(), self._by_layer(squares)

    def _by_layer(self, squares: Tensor) -> Tensor:
        # To check the lengths, torch would wait for the GPU.
        return torch.segment_reduce(squares, "sum", lengths=self._rows, unsafe=True)


def _layer_of(parameter: str, stage: int) -> str:
    if parameter.startswith("layers."):
        return parameter.split(".")[1]
    # The last stage's copy of a tied embedding adds nothing, and stands where the head would.
    return "embedding" if parameter == EMBEDDING and stage == 0 else "head"
