"""torchtitan's side: its own Trainer, Llama, FSDP, loss and optimizer.

Its flex and varlen attention have no backward pass on a CPU, so the kernel is SDPA, as on the
other sides. Nothing is recomputed, and weights are gathered and gradients reduced once a step.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import throughput_titan_cpu  # noqa: F401
import torch
from throughput_trial import Trial
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable, PrecisionConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import ComplexRoPE, Linear
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.llama3 import Llama3Model, build_model_config
from torchtitan.models.llama3.flavors import _build_llama3_layers
from torchtitan.trainer import Trainer


class CausalAttention(InnerAttention):
    """torchtitan lays a micro-batch's rows end to end."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        length: int

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._length = config.length

    # torchtitan finds the arguments by these names.
    def forward(self, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, **settings: Any) -> Tensor:
        rows = (t.unflatten(0, (-1, self._length)).transpose(1, 2) for t in (q_THK, k_THK, v_THV))
        mixed = scaled_dot_product_attention(
            *rows, is_causal=True, scale=settings["scale"], enable_gqa=settings["enable_gqa"]
        )
        return mixed.transpose(1, 2).flatten(0, 1)


class NoInput(Configurable):
    """In place of a tokenizer and a data loader, since each step is handed its rows."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config: Config, **_settings: Any) -> None:
        self.config = config


def titan(trial: Trial) -> None:
    os.environ["LOCAL_RANK"] = str(trial.gpu or 0)
    logging.getLogger("torchtitan").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "DTensor .* may not have complete support on cpu")
    trial.join()
    # As torchtitan does when it forms the process group itself.
    torch.autograd.set_multithreading_enabled(False)
    loop = _config(trial).build()
    (model,) = loop.engine.model_parts
    trial.check_shape("torchtitan", model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # gloo has no sum with a factor, even of 1.
            module.set_force_sum_reduction_for_comms(True)
    micro_batches = loop.microbatch_generator(_micro_batches(trial))
    while loop.should_continue_training():
        loop.train_step(micro_batches)
        trial.step_done()


def _config(trial: Trial) -> Trainer.Config:
    training, optimizer = trial.job.training, trial.job.training.optimizer
    length, replicas = trial.job.data.sequence_length, trial.workers
    replicated = "replicated" in trial.switches
    parallelism = ParallelismConfig(
        data_parallel_replicate_degree=replicas if replicated else 1,
        data_parallel_shard_degree=1 if replicated else replicas,
        fsdp_reshard_after_forward="never",
        fsdp_defer_gradient_reduction=True,
    )
    loss = CrossEntropyLoss.Config(global_vocab_size=trial.job.model.vocab_size)
    adamw = AdamW.Config(
        pattern=".*",
        lr=training.learning_rate,
        betas=(optimizer.beta1, optimizer.beta2),
        weight_decay=optimizer.weight_decay,
    )
    return Trainer.Config(
        model=_model(trial, parallelism),
        loss=ChunkedLossWrapper.Config(loss_fn=loss) if "chunked" in trial.switches else loss,
        precision=PrecisionConfig(
            param_dtype="bfloat16" if training.precision == "bf16" else "float32"
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[adamw]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, min_lr_factor=1.0),
            max_norm=optimizer.gradient_clip,
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=trial.micro_batch_size * length,
            num_tokens_per_train_step=training.global_batch_size * length,
            steps=training.steps,
        ),
        parallelism=parallelism,
        activation_remat=None,
        tokenizer=NoInput.Config(),
        dataloader=NoInput.Config(),
        dump_folder=str(trial.folder),
    )


def _model(trial: Trial, parallelism: ParallelismConfig) -> Llama3Model.Config:
    """Its smallest Llama, resized."""
    shape, length = trial.job.model, trial.job.data.sequence_length
    width, vocabulary = shape.hidden_size, shape.vocab_size
    layers = _build_llama3_layers(
        n_layers=shape.layers,
        dim=width,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        hidden_dim=shape.ffn_size,
        rope=ComplexRoPE.Config(
            dim=shape.head_size, max_context_length=length, theta=shape.rope_base
        ),
        attn_backend="flex",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    for attention in (layer.attention for layer in layers):
        sharding = attention.inner_attention.sharding_config
        attention.inner_attention = CausalAttention.Config(length=length, sharding_config=sharding)
    base = build_model_config(
        "debugmodel", seq_len=length, attn_backend="flex", parallelism=parallelism
    )
    model = replace(
        base,
        dim=width,
        vocab_size=vocabulary,
        layers=layers,
        tok_embeddings=replace(base.tok_embeddings, num_embeddings=vocabulary, embedding_dim=width),
        norm=replace(base.norm, normalized_shape=width),
        lm_head=replace(base.lm_head, in_features=width, out_features=vocabulary),
    )
    if "compiled" not in trial.switches:
        model.local_compile.regions = []
    if trial.gpu is None and trial.job.training.precision == "bf16":
        # A CPU has no product of bf16 matrices with an fp32 result.
        for _, linear, _, _ in model.traverse(Linear.Config):
            linear.inplace_wgrad_accum = False
    return model


def _micro_batches(trial: Trial) -> Iterator[TokenizedTrainingMicrobatch]:
    own = trial.layout.rows_of(trial.rank, trial.job.training.global_batch_size)
    for step in range(1, trial.job.training.steps + 1):
        for rows in batched(own, trial.micro_batch_size, strict=True):
            batch = trial.training(step, range(rows[0], rows[-1] + 1))
            count = batch.tokens.size
            yield TokenizedTrainingMicrobatch(
                input=torch.from_numpy(batch.tokens).flatten(),
                labels=torch.from_numpy(batch.targets).flatten(),
                positions=torch.from_numpy(batch.positions).flatten(),
                padding_mask=torch.zeros(count, dtype=torch.bool),
                loss_token_counts=torch.tensor(count),
                routing_token_counts=torch.tensor([count]),
            )
