"""Makes torch's meta device pass for a worker's own, and this process for one rank of many."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

from outlast_core.planning.layout import Layout
from outlast_train.model import kernels

# Not FakeTensorMode: it wraps the same tensors, and takes ten times as long for each operation.
DEVICE = torch.device("meta")


@contextmanager
def fake_world(layout: Layout, stage: int, device: torch.device) -> Iterator[None]:
    """As the stage's first rank, whose pieces are the largest. Collectives reach nobody."""
    backends = ",".join(f"{kind}:fake" for kind in sorted({"cpu", device.type}))
    rank = stage * layout.dp * layout.tp
    dist.init_process_group(backends, store=FakeStore(), rank=rank, world_size=layout.world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def fake_device(on_gpu: bool) -> Iterator[None]:
    """It changes torch for the whole process, so nothing else may use torch meanwhile."""
    replacements: list[tuple[object, str, object]] = [
        # What the engine chooses its kernels by.
        (Tensor, "is_cuda" if on_gpu else "is_cpu", property(_is_fake)),
        # On the meta device torch would take these two apart, and keep every part.
        (functional, "scaled_dot_product_attention", _attention),
        (functional, "rms_norm", _FusedRmsNorm.apply),
        # oneDNN's products do not run on the meta device.
        (kernels, "_onednn_is_faster", lambda: False),
        # FSDP looks for streams there, and takes weights on that device for unallocated ones.
        (torch, "meta", SimpleNamespace(vars(torch.cpu), current_device=lambda: None)),
        (_fsdp_collectives, "record_grad_output_stream", lambda _tensor, _stream: None),
        (DTensor, "is_meta", False),
        (FSDPParamGroup, "_validate_no_meta_params", lambda _group: None),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement, create=True))
        yield


def _is_fake(tensor: Tensor) -> bool:
    return tensor.device == DEVICE


def _attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, **_: bool) -> Any:
    """Every fused kernel keeps the same: its inputs, its output and a number for each query."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0, is_causal)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """Allocates and keeps what CUDA's kernel does."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _shape: Any, weight: Tensor, _epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, hidden.new_empty(len(hidden), dtype=torch.float32))
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, _gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        hidden, weight, _scales = ctx.saved_tensors
        return torch.empty_like(hidden), None, torch.empty_like(weight), None
