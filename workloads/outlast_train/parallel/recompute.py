"""Trades memory for time. Methods are replaced in place, since a wrapper would rename weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from outlast_api.job import Recompute
from outlast_train.model.decoder import Layer, Norm, SwiGLU

_RECIPE = "outlast_recipe"


def apply_recompute(layer: Layer, mode: Recompute) -> None:
    """`full` keeps only a layer's input. `selective` repeats what needs no matrix product."""
    module: nn.Module = layer
    if mode == "full":
        module.forward = partial(
            checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
        )
    elif mode == "selective":
        for part in layer.modules():
            if isinstance(part, Norm | SwiGLU):
                part.register_forward_hook(_attach_recipe)
        module.forward = partial(_keeping_recipes, layer.forward)


def _attach_recipe(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Runs after tensor parallelism's hook, so a norm's recipe includes its gather."""
    setattr(output, _RECIPE, partial(module, *inputs))


def _keeping_recipes(forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
    with saved_tensors_hooks(_pack, _unpack):
        return forward(*inputs)


def _pack(tensor: Tensor) -> Any:
    return getattr(tensor, _RECIPE, None) or tensor.detach()


@torch.no_grad()
def _unpack(packed: Tensor | Callable[[], Tensor]) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed()
