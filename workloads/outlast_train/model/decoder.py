"""A pre-norm decoder. Parameter names are the checkpoint's names, so they never change."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from outlast_api.architecture import Architecture
from outlast_api.training_spec import Precision
from outlast_train.model.attention import Attention
from outlast_train.model.context import Context
from outlast_train.model.kernels import Postponed, project, rms_norm, swiglu
from outlast_train.model.micro_batch import MicroBatch
from outlast_train.model.vocabulary import Embedding, Head

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp32": torch.float32}
EMBEDDING, HEAD = "embedding.weight", "head.weight"

Objective = Callable[[Head, Tensor, MicroBatch], Tensor]
"""From the head and the last hidden states to a micro-batch's summed loss."""


class Norm(nn.Module):
    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(model.hidden_size))
        self.epsilon = model.norm_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.epsilon)


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up)


class FeedForward(nn.Module):
    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(model.ffn_size, model.hidden_size))
        self.up = nn.Parameter(torch.empty(model.ffn_size, model.hidden_size))
        self.down = nn.Parameter(torch.empty(model.hidden_size, model.ffn_size))
        self.activation = SwiGLU()
        self.postponed: Postponed | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = project(hidden, self.gate, self.up, postponed=self.postponed)
        return project(self.activation(gate, up), self.down, postponed=self.postponed)[0]


class Layer(nn.Module):
    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.attention_norm = Norm(model)
        self.attention = Attention(model)
        self.feed_forward_norm = Norm(model)
        self.feed_forward = FeedForward(model)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), context)
        return cast(Tensor, hidden + self.feed_forward(self.feed_forward_norm(hidden)))


class Decoder(nn.Module):
    """Hidden states have the shape (tokens, width). A pipeline stage drops the parts it lacks."""

    def __init__(self, model: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.architecture, self.dtype = model, dtype
        self.embedding: Embedding | None = Embedding(model, dtype)
        self.layers = nn.ModuleDict({str(index): Layer(model) for index in range(model.layers)})
        self.norm: Norm | None = Norm(model)
        self.head: Head | None = Head(model)
        if model.tied_embeddings:
            self.head.weight = self.embedding.weight

    def stored_name(self, parameter: str) -> str:
        """A tied head has no state of its own."""
        return EMBEDDING if parameter == HEAD and self.architecture.tied_embeddings else parameter

    def each_layer(self) -> list[Layer]:
        return cast(list[Layer], list(self.layers.values()))

    def forward(
        self,
        hidden: Tensor | None,
        batch: MicroBatch,
        objective: Objective | None,
        layers: range | None = None,
    ) -> Tensor:
        """From `hidden`, or else the tokens, through `layers` or all, and then any `objective`."""
        context = Context(self.architecture, batch.tokens, batch.documents, self.dtype)
        if hidden is None:
            assert self.embedding is not None
            hidden = cast(Tensor, self.embedding(batch.tokens))
        for index in self.layers if layers is None else map(str, layers):
            hidden = cast(Tensor, self.layers[index](hidden, context))
        if objective is None:
            return hidden
        assert self.norm is not None
        assert self.head is not None
        return objective(self.head, self.norm(hidden), batch)


def parameter_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Of all that is stored, so without a tied head."""
    with torch.device("meta"):
        decoder = Decoder(model, torch.float32)
    return {name: tuple(weight.shape) for name, weight in decoder.named_parameters()}
