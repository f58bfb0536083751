"""Draws the tokens that follow prompts, many at once."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from outlast_api.errors import InputError
from outlast_train.inference.cache import CachedDecoder
from outlast_train.model.decoder import Decoder

_PROMPT_TOKENS_AT_ONCE = 2048
# Prompts are sorted by length within this many batches, which saves padding.
_SORTED_BATCHES = 8


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    temperature: float = 0.7
    """0 takes the likeliest token."""
    top_p: float = 1.0
    seed: int = 0


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    """Without the stop token."""
    stopped: bool = False
    """Whether the model ended it, and not a limit on its length."""


@dataclass(frozen=True)
class _Row:
    prompt: tuple[int, ...]
    room: int
    random: np.random.Generator
    reply: Reply


@dataclass(frozen=True)
class Generator:
    decoder: Decoder
    stop_ids: Collection[int]
    known_ids: int
    """The tokenizer's size. An embedding may have more rows."""
    sampling: Sampling
    batch_size: int = 16

    def replies(self, prompts: Iterable[Sequence[int]], count: int = 1) -> Iterator[list[Reply]]:
        """`count` replies to each prompt, in order. One that fills the context gets empty ones.

        Each reply has random numbers of its own, so batching changes it only by rounding.
        """
        numbered = enumerate(prompts)
        while chunk := list(islice(numbered, max(1, _SORTED_BATCHES * self.batch_size // count))):
            groups = [[self._row(*each, index) for index in range(count)] for each in chunk]
            rows = [row for group in groups for row in group if row.room > 0]
            rows.sort(key=lambda row: len(row.prompt))
            for start in range(0, len(rows), self.batch_size):
                self._draw(rows[start : start + self.batch_size])
            yield from ([row.reply for row in group] for group in groups)

    def _row(self, number: int, prompt: Sequence[int], index: int) -> _Row:
        model, room = self.decoder.architecture, self.sampling.max_new_tokens
        if max(prompt) >= model.vocab_size:
            raise InputError(f"the model's vocabulary lacks the tokenizer's id {max(prompt)}")
        if model.max_positions:
            room = min(room, model.max_positions - len(prompt))
        random = np.random.default_rng([self.sampling.seed, number, index])
        return _Row(tuple(prompt), room, random, Reply())

    @torch.no_grad()
    def _draw(self, rows: list[_Row]) -> None:
        model, logits = self._read_prompts([row.prompt for row in rows])
        while True:
            chances = logits.new_tensor([row.random.random() for row in rows], dtype=torch.float64)
            chosen = choose(logits[:, : self.known_ids], chances, self.sampling)
            going = []
            for index, (row, token) in enumerate(zip(rows, chosen.tolist(), strict=True)):
                row.reply.stopped = token in self.stop_ids
                if not row.reply.stopped:
                    row.reply.tokens.append(token)
                    if len(row.reply.tokens) < row.room:
                        going.append(index)
            if not going:
                return
            if len(going) < len(rows):
                model.keep(chosen.new_tensor(going))
                rows, chosen = [rows[index] for index in going], chosen[going]
            logits = model.advance(chosen[:, None])

    def _read_prompts(self, prompts: list[tuple[int, ...]]) -> tuple[CachedDecoder, Tensor]:
        """A prompt that several rows share is computed once."""
        distinct, longest = list(dict.fromkeys(prompts)), max(map(len, prompts))
        padded = [(0,) * (longest - len(prompt)) + prompt for prompt in distinct]
        tokens = torch.tensor(padded, device=next(self.decoder.parameters()).device)
        model = CachedDecoder(self.decoder, tokens.new_tensor([longest - len(p) for p in distinct]))
        for part in tokens.split(max(1, _PROMPT_TOKENS_AT_ONCE // len(distinct)), 1):
            logits = model.advance(part)
        rows = tokens.new_tensor(list(map(distinct.index, prompts)))
        model.keep(rows)
        return model, logits[rows]


def choose(logits: Tensor, chances: Tensor, sampling: Sampling) -> Tensor:
    """Each row's token at its chance, from 0 to 1, along the cumulative distribution."""
    if not logits.isfinite().all():
        raise InputError("the model's logits are not finite, so its weights are broken")
    if sampling.temperature == 0:
        return logits.argmax(1)
    shifted = (logits - logits.amax(1, keepdim=True)).double()
    weights = shifted.div_(sampling.temperature).softmax(1)
    if sampling.top_p < 1:
        ordered = weights.sort(descending=True).values
        last = (ordered.cumsum(1) < sampling.top_p).sum(1, keepdim=True)
        weights *= weights >= ordered.gather(1, last.clamp(max=weights.shape[1] - 1))
    totals = weights.cumsum(1)
    return torch.searchsorted(totals, chances[:, None] * totals[:, -1:], right=True)[:, 0]
