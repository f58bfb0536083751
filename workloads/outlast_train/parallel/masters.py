"""The fp32 master weights behind a decoder, and their fp32 gradients."""

from collections.abc import Mapping
from itertools import chain, pairwise
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from outlast_core.planning.layout import Layout
from outlast_train.model.decoder import EMBEDDING, HEAD, Decoder
from outlast_train.parallel.audit import Audit
from outlast_train.parallel.collectives import AuditedAllGather, AuditedReduceScatter
from outlast_train.parallel.groups import Groups


class Masters(Protocol):
    weights: dict[str, Tensor]
    """This rank's piece of each parameter."""

    def publish(self) -> None:
        """Makes the decoder compute with `weights` as they now are."""

    def before_backward(self, chunk: int, last: bool) -> None:
        """`last`: whether this is the chunk's last micro-batch of the step."""

    def take_gradients(self) -> dict[str, Tensor]:
        """For each of `weights`, the sum over all micro-batches and replicas."""


class WholeMasters:
    """For a single replica, which has nothing to gather or reduce."""

    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        self.weights: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        if decoder.embedding is not None:
            decoder.embedding.sparse_gradient = True
        for name, shaped in list(decoder.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            name = decoder.stored_name(name)
            weight = self.weights.setdefault(name, torch.empty(shaped.shape, device=device))
            if decoder.dtype != weight.dtype and owner != "embedding":
                weight = self._copies[name] = torch.empty_like(weight, dtype=decoder.dtype)
            parameter = nn.Parameter(weight)
            if owner == "embedding":
                parameter.register_post_accumulate_grad_hook(_make_gradient_dense)
            setattr(decoder.get_submodule(owner), attribute, parameter)
        _sum_gradients_in_fp32(decoder)
        self._decoder, self._parameters = decoder, dict(decoder.named_parameters())

    def publish(self) -> None:
        for name, copy in self._copies.items():
            copy.copy_(self.weights[name])

    def before_backward(self, chunk: int, last: bool) -> None:
        """Every micro-batch is alike here."""

    def take_gradients(self) -> dict[str, Tensor]:
        return _take_gradients(self._decoder, self._parameters)


class ShardedMasters:
    """ZeRO-1 has one all-gather and one reduce-scatter a step, however many micro-batches run.

    ZeRO-2 reduces after each micro-batch, and ZeRO-3 also gathers for each pass. Under those, all
    replicas must run the same number.
    """

    def __init__(
        self, decoder: Decoder, device: torch.device, layout: Layout, groups: Groups, audit: Audit
    ) -> None:
        assert groups.replicas is not None
        mesh, self._zero = DeviceMesh.from_group(groups.replicas, device.type), layout.zero
        chunks: list[list[nn.Module]] = [
            [decoder.layers[str(index)] for index in chunk]
            for chunk in layout.chunks_of(groups.place.stage)
        ]
        if decoder.embedding is not None:
            chunks[0].insert(0, decoder.embedding)
        # What is left of it by then is the last norm and the head.
        chunks[-1].append(decoder)
        for module in chain.from_iterable(chunks):
            dtype = torch.float32 if module is decoder.embedding else decoder.dtype
            policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            # A unit at a time, and before it is sharded: on DTensors this is slow.
            _allocate(module, device)
            # The head's backward pass follows at once.
            frees = layout.zero == 3 and module is not decoder
            with _WithoutDetaching():
                fully_shard(module, mesh=mesh, reshard_after_forward=frees, mp_policy=policy)
            # The gathered weights exist only once a forward pass has begun.
            module.register_forward_pre_hook(_sum_gradients_in_fp32)
        self._chunks = cast(list[list[FSDPModule]], chunks)
        for unit in chain.from_iterable(self._chunks):
            unit.set_reshard_after_backward(layout.zero == 3, recurse=False)
            if next(cast(nn.Module, unit).parameters(), None) is not None:
                unit.set_gradient_divide_factor(1)
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_custom_all_gather(AuditedAllGather(audit))
                unit.set_custom_reduce_scatter(AuditedReduceScatter(audit))
        if layout.zero == 3:
            if decoder.embedding is not None:
                self._chunks[0][0].set_unshard_in_backward(False)
            # FSDP's own guess of what comes next fails with several micro-batches in flight.
            for earlier, later in chain.from_iterable(map(pairwise, self._chunks)):
                later.set_modules_to_backward_prefetch([earlier])
        self._decoder, self._parameters = decoder, dict(decoder.named_parameters())
        self.weights: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.weights.setdefault(decoder.stored_name(name), _local(parameter))

    def publish(self) -> None:
        if HEAD in self._parameters and HEAD not in self.weights:
            _local(self._parameters[HEAD]).copy_(self.weights[EMBEDDING])
        for unit in chain.from_iterable(self._chunks):
            unit.reshard()

    def before_backward(self, chunk: int, last: bool) -> None:
        for number, units in enumerate(self._chunks):
            reduces = number == chunk and (last or self._zero > 1)
            for unit in units:
                unit.set_requires_gradient_sync(reduces, recurse=False)

    def take_gradients(self) -> dict[str, Tensor]:
        return _take_gradients(self._decoder, self._parameters)


def _sum_gradients_in_fp32(module: nn.Module, _inputs: Any = None) -> None:
    for parameter in module.parameters():
        if parameter.grad_dtype != torch.float32:
            parameter.grad_dtype = torch.float32


def _make_gradient_dense(parameter: Tensor) -> None:
    """Later sparse parts are then added in place, where they would pile up."""
    assert parameter.grad is not None
    parameter.grad = parameter.grad.to_dense()


def _take_gradients(decoder: Decoder, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    gradients: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        assert parameter.grad is not None
        name, gradient, parameter.grad = decoder.stored_name(name), _local(parameter.grad), None
        gradients[name] = gradients[name].add_(gradient) if name in gradients else gradient
    return gradients


class _WithoutDetaching(TorchFunctionMode):
    """A DTensor's first `detach` in each shape is traced, which is half the time of a small build.

    FSDP detaches each shard that it has just made, which nothing else refers to.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.detach and type(args[0]) is DTensor and not args[0].requires_grad:
            return args[0]
        return func(*args, **kwargs or {})


def _allocate(unit: nn.Module, device: torch.device) -> None:
    for module in unit.modules():
        for name, shaped in list(module.named_parameters(recurse=False)):
            if shaped.is_meta:
                setattr(module, name, nn.Parameter(torch.empty(shaped.shape, device=device)))


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor
