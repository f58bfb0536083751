"""The work of one step, as the planner's memory and time models see it."""

import math
from dataclasses import dataclass
from functools import cached_property

from outlast_api.architecture import Architecture
from outlast_api.job import JobSpec
from outlast_api.training_spec import Precision
from outlast_core.planning.devices import Device
from outlast_core.planning.layout import Layout

CPU_ROW_TOKENS = 1024
"""On a CPU, longer packed rows take more memory and gain next to no speed."""
MICRO_BATCHES_FOR_A_STAGE = 4
"""With this many packed rows for each further stage, a pipeline idles a fifth of the time."""

_CONVERSATIONS = {"pretrain": 0, "sft": 1, "dpo": 2}


@dataclass(frozen=True)
class Workload:
    model: Architecture
    sequence_length: int
    global_batch_size: int
    precision: Precision
    device: Device
    workers_per_node: int
    mask_between_documents: bool = False
    conversations: int = 0
    """In each sample, if samples are packed into rows: 1 for SFT and 2 for DPO."""
    sample_tokens: float | None = None
    """The mean size of a packed sample. Default: the largest."""

    @cached_property
    def mean_length(self) -> float:
        """Of a sequence or a conversation: the tokens that attend to each other."""
        if self.conversations and self.sample_tokens:
            return self.sample_tokens / self.conversations
        return self.sequence_length

    @cached_property
    def tokens_per_sample(self) -> float:
        return max(self.conversations, 1) * self.mean_length

    def samples(self, dp: int) -> int:
        """Those of the busiest of `dp` replicas, for which the others wait."""
        return math.ceil(self.global_batch_size / dp)

    def rows(self, dp: int) -> int:
        """How many times sequenceLength tokens the busiest of `dp` replicas takes in a step."""
        return math.ceil(self.samples(dp) * self.tokens_per_sample / self.sequence_length)

    def micro_batches(self, layout: Layout) -> tuple[int, float]:
        """How many the busiest replica runs in a step, and the tokens in each."""
        samples, room = self.samples(layout.dp), self.room(layout.micro_batch_size)
        if not self.conversations:
            return math.ceil(samples / layout.micro_batch_size), room
        tokens = samples * self.tokens_per_sample
        wanted = max(math.ceil(tokens / room), MICRO_BATCHES_FOR_A_STAGE * (layout.pp - 1))
        count = min(wanted, samples)
        return count, tokens / count

    def room(self, micro_batch_size: int) -> int:
        """The tokens that a micro-batch is filled up to."""
        tokens = micro_batch_size * self.sequence_length
        return min(tokens, CPU_ROW_TOKENS) if self.conversations and self.device.is_cpu else tokens

    def most_tokens(self, micro_batch_size: int) -> int:
        """In one micro-batch. A conversation or a pair is never split."""
        return max(self.room(micro_batch_size), self.conversations * self.sequence_length)

    @property
    def has_pairs(self) -> bool:
        return self.conversations == 2

    @cached_property
    def has_flash_kernel(self) -> bool:
        return not self.device.is_cpu and self.precision == "bf16" and self.model.head_size <= 128

    @cached_property
    def repeats_keys_and_values(self) -> bool:
        """Whether attention runs on a CUDA kernel that takes no grouped heads."""
        grouped = self.has_flash_kernel and not self.mask_between_documents
        return not (self.device.is_cpu or grouped)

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
        return round(12 * self.model.heads * self.model.head_size * self.mean_length)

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
        tokens = round(self.global_batch_size * self.tokens_per_sample)
        return tokens * (self.model.layers * layer + self.head_flops)

    @cached_property
    def _layer_parameters(self) -> int:
        return self.model.layer_parameters

    def stage_parameters(self, stage_layers: tuple[int, ...], stage: int) -> int:
        """Before tensor parallelism splits them. A tied head has a copy, so it counts too."""
        ends = (stage == 0) + (stage == len(stage_layers) - 1)
        layers = stage_layers[stage] * self._layer_parameters
        return layers + ends * self.model.embedding_parameters

    def most_parameters(self, layout: Layout) -> float:
        """Those of a worker of the largest stage, before ZeRO shards them."""
        layers = layout.stage_layers
        stages = {0, layers.index(max(layers)), len(layers) - 1}
        return max(self.stage_parameters(layers, stage) for stage in stages) / layout.tp

    def nodes(self, layout: Layout) -> int:
        """Those that hold a worker of the layout."""
        return math.ceil(layout.world_size / self.workers_per_node)


def workload_of(
    spec: JobSpec,
    model: Architecture,
    global_batch_size: int,
    device: Device,
    sample_tokens: float | None = None,
) -> Workload:
    conversations = _CONVERSATIONS[spec.objective]
    return Workload(
        model=model,
        sequence_length=spec.data.sequence_length,
        global_batch_size=global_batch_size,
        precision=spec.training.precision,
        device=device,
        workers_per_node=spec.nodes.workers,
        mask_between_documents=spec.data.mask_between_documents or conversations > 0,
        conversations=conversations,
        sample_tokens=sample_tokens,
    )
