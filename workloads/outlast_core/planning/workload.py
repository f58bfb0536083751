"""The work of one step, as the planner's memory and time models see it."""

from dataclasses import dataclass
from functools import cached_property

from outlast_api.architecture import Architecture
from outlast_api.training_spec import Precision
from outlast_core.planning.devices import Device


@dataclass(frozen=True)
class Workload:
    model: Architecture
    sequence_length: int
    global_batch_size: int
    precision: Precision
    device: Device
    workers_per_node: int
    mask_between_documents: bool = False

    @cached_property
    def repeats_keys_and_values(self) -> bool:
        """Whether attention runs on a CUDA kernel that takes no grouped heads."""
        flash = self.precision == "bf16" and self.model.head_size <= 128
        return not self.device.is_cpu and (self.mask_between_documents or not flash)

    @cached_property
    def has_dense_mask(self) -> bool:
        """Only the GPU's bf16 attention kernel keeps documents apart without one."""
        return self.mask_between_documents and (self.device.is_cpu or self.precision == "fp32")

    @cached_property
    def value_bytes(self) -> int:
        """The size of an activation, and of a parameter as compute uses it."""
        return 2 if self.precision == "bf16" else 4

    @cached_property
    def peak_flops(self) -> float:
        return self.device.peak_flops if self.precision == "bf16" else self.device.fp32_flops

    @cached_property
    def attention_flops(self) -> int:
        """For one token in one layer, forward and backward, with no saving from causality."""
        return 12 * self.model.hidden_size * self.sequence_length

    @cached_property
    def layer_flops(self) -> int:
        """What one token really costs in one layer: the kernel skips the masked half."""
        return 6 * self.model.layer_parameters + self.attention_flops // 2

    @cached_property
    def head_flops(self) -> int:
        return 6 * self.model.embedding_parameters

    @cached_property
    def model_flops(self) -> int:
        """A step's FLOPs as MFU counts them: attention in full, no recompute and no padding."""
        layer = 6 * self.model.layer_parameters + self.attention_flops
        tokens = self.global_batch_size * self.sequence_length
        return tokens * (self.model.layers * layer + self.head_flops)

    def stage_parameters(self, stage_layers: tuple[int, ...], stage: int) -> int:
        """Before tensor parallelism splits them."""
        ends = (stage == 0) + (stage == len(stage_layers) - 1)
        layers = stage_layers[stage] * self.model.layer_parameters
        return layers + ends * self.model.embedding_parameters


def heaviest_stages(stage_layers: tuple[int, ...]) -> set[int]:
    """The stages at which a cost can peak: the last, and the first of each size."""
    return {len(stage_layers) - 1, *map(stage_layers.index, set(stage_layers))}
