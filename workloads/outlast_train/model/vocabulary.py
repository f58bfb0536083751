"""The two ends of the decoder. Each may hold only a run of the vocabulary's rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from outlast_api.architecture import Architecture
from outlast_train.model.kernels import add_product, add_to_gradient, exponentiate, product

# The most logits that exist at once, by whichever limit is lower.
_CHUNK_TOKENS = 1024
_CHUNK_BYTES = 2**28
# Each chunk costs a pass over the weight's fp32 gradient, which a GPU hides only in a long product.
_GPU_FACTOR = 4


@dataclass(frozen=True)
class VocabularyShare:
    """Which rows a module holds, and how it combines a result with the holders of the others."""

    most_rows: int
    """The size of the largest share."""
    first_id: int = 0
    combine: Callable[[Tensor, Literal["max", "sum"]], None] = lambda tensor, how: None

    def locate(self, ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """A valid row for each id, and as a column, whether that row is the id's own."""
        shifted = ids - self.first_id
        clamped = shifted.clamp(0, rows - 1)
        return clamped, (clamped == shifted)[:, None]


class Embedding(nn.Module):
    """Its weight stays in fp32, so that a frequent token's gradient is summed in fp32."""

    def __init__(self, model: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(model.vocab_size, model.hidden_size))
        self.dtype = dtype
        self.share = VocabularyShare(model.vocab_size)
        self.sparse_gradient = False

    def forward(self, tokens: Tensor) -> Tensor:
        rows, held = self.share.locate(tokens.flatten(), len(self.weight))
        vectors = functional.embedding(rows, self.weight, sparse=self.sparse_gradient)
        return vectors.to(self.dtype) * held


class Head(nn.Module):
    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(model.vocab_size, model.hidden_size))
        self.share = VocabularyShare(model.vocab_size)

    def forward(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, noted: Tensor | None = None
    ) -> Tensor:
        """The sum of the targets' log-probabilities, each times its weight. `noted` gets each."""
        targets, weights = targets.flatten(), weights.flatten()
        if len(hidden) <= _chunk_tokens(hidden, self.share)[0]:
            # To keep one chunk's logits is cheaper than to keep a gradient of the whole weight.
            terms = self.log_probabilities(hidden, targets) * weights
            if noted is not None:
                noted.copy_(terms.detach())
            return terms.sum(dtype=torch.float64)
        arguments = (targets, weights, noted, self.share, torch.is_grad_enabled())
        return cast(Tensor, _LogLikelihood.apply(hidden, self.weight, *arguments))

    def log_probabilities(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Of each target, for a loss that is not linear in them."""
        arguments = (targets, self.share, torch.is_grad_enabled())
        return cast(Tensor, _LogProbabilities.apply(hidden, self.weight, *arguments))


def _chunk_tokens(hidden: Tensor, share: VocabularyShare) -> tuple[int, int]:
    """The most tokens in a chunk, and the most whose logits may be kept."""
    factor = _GPU_FACTOR if hidden.is_cuda else 1
    # Ranks that hold a row more or less must still cut the same chunks.
    fitting = factor * _CHUNK_BYTES // (share.most_rows * hidden.itemsize)
    return min(factor * _CHUNK_TOKENS, fitting), fitting


def _chunks(hidden: Tensor, share: VocabularyShare) -> list[slice]:
    size = math.ceil(len(hidden) / math.ceil(len(hidden) / _chunk_tokens(hidden, share)[0]))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _scaled(logits: Tensor, scale: Tensor, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """From a chunk's gradient, `logits * scale`: that of its states, and the weight's factor."""
    # Scaling the rows of the small factors saves a pass over the logits.
    return product(logits, weight) * scale, (hidden * scale).to(hidden.dtype)


class _LogLikelihood(torch.autograd.Function):
    """Takes both gradients while a chunk's logits exist, so none is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        weights: Tensor,
        noted: Tensor | None,
        share: VocabularyShare,
        training: bool,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float64)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient: Tensor | None = None
        for chunk in _chunks(hidden, share):
            logits = product(hidden[chunk], weight.T)
            log_probabilities, sums = _replace_with_gradient(logits, targets[chunk], share)
            terms = log_probabilities * weights[chunk]
            total += terms.sum(dtype=torch.float64)
            if noted is not None:
                noted[chunk] = terms
            if training:
                scale = -weights[chunk, None] / sums
                hidden_gradient[chunk], factor = _scaled(logits, scale, hidden[chunk], weight)
                weight_gradient = add_product(weight_gradient, logits.T, factor)
            del logits
        if weight_gradient is not None:
            ctx.save_for_backward(hidden_gradient, weight_gradient)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, of_weight = (saved.mul_(gradient) for saved in ctx.saved_tensors)
        return of_hidden, of_weight, None, None, None, None, None


class _LogProbabilities(torch.autograd.Function):
    """Keeps the first chunks' logits, as far as they fit, and computes the others again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        share: VocabularyShare,
        training: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.share, ctx.kept = share, []
        results = []
        for chunk in _chunks(hidden, share):
            logits = product(hidden[chunk], weight.T)
            log_probabilities, sums = _replace_with_gradient(logits, targets[chunk], share)
            results.append(log_probabilities)
            if training and min(chunk.stop, len(hidden)) <= _chunk_tokens(hidden, share)[1]:
                ctx.kept.append((logits, sums))
            del logits
        return torch.cat(results)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        of_hidden, of_weight = torch.empty_like(hidden), None
        for chunk in _chunks(hidden, ctx.share):
            if ctx.kept:
                logits, sums = ctx.kept.pop(0)
            else:
                logits = product(hidden[chunk], weight.T)
                sums = _replace_with_gradient(logits, targets[chunk], ctx.share)[1]
            scale = -gradient[chunk, None] / sums
            of_hidden[chunk], factor = _scaled(logits, scale, hidden[chunk], weight)
            of_weight = add_to_gradient(weight, logits.T, factor, of_weight)
            del logits
        return of_hidden, of_weight, None, None, None


def _replace_with_gradient(
    logits: Tensor, targets: Tensor, share: VocabularyShare
) -> tuple[Tensor, Tensor]:
    """Turns each row into (softmax - one-hot) times a factor.

    Returns the targets' log-probabilities, and the factors as a column.
    """
    columns, held = share.locate(targets, logits.shape[1])
    peaks = logits.amax(1, keepdim=True).float()
    share.combine(peaks, "max")
    # Not gather and scatter: on a CPU, a bf16 scatter copies all the logits to fp32 and back.
    places = torch.arange(len(logits), device=logits.device)[:, None], columns[:, None]
    chosen = logits[places] - peaks
    totals = torch.stack([exponentiate(logits, peaks), chosen * held])
    share.combine(totals, "sum")
    sums, target_logits = totals
    logits[places] = (chosen.exp() - sums * held).to(logits.dtype)
    return (target_logits - sums.log())[:, 0], sums
