"""Lays conversations and pairs end to end, in rows of about equal length."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast_core.data.samples import Conversation, Sample
from outlast_train.model.micro_batch import Documents, MicroBatch, Pairs, Spans, on_device


def spread(sizes: Sequence[int], bins: int, capacity: float = math.inf) -> list[list[int]]:
    """The indices in each bin. The largest goes first, each to the emptiest bin.

    One that does not fit there opens a further bin, unless the emptiest holds nothing.
    """
    contents: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0, number) for number in range(bins)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if loads[0][0] and loads[0][0] + sizes[index] > capacity:
            heapq.heappush(loads, (0, len(contents)))
            contents.append([])
        load, number = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], number))
        contents[number].append(index)
    return contents


@dataclass(frozen=True)
class Document:
    """Tokens, each with the one that follows it and that one's weight."""

    tokens: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float32]
    shared: int = 0
    """How many tokens come before these, at the start of the document before this one."""


def documents_of(sample: Sample) -> list[Document]:
    """What the model must compute. The start that a pair has in common is there once.

    Targets in that start would cancel in DPO's loss, so they get no weight.
    """
    if len(sample) == 1:
        return [_document(sample[0], 0, 1)]
    # The last common token has two targets, so each reply starts with a copy of it.
    shared = max(_common_start(*sample) - 1, 0)
    chosen, rejected = _document(sample[0], 0, 1), _document(sample[1], shared, -1)
    chosen.weights[:shared] = 0
    return [chosen, rejected] if len(rejected.tokens) else [chosen]


def _document(conversation: Conversation, start: int, sign: int) -> Document:
    tokens, weights = conversation.tokens[start:], conversation.is_target[start + 1 :]
    return Document(tokens[:-1], tokens[1:], weights * np.float32(sign), start)


def _common_start(first: Conversation, second: Conversation) -> int:
    both = slice(min(len(first.tokens), len(second.tokens)))
    same = first.tokens[both] == second.tokens[both]
    same &= first.is_target[both] == second.is_target[both]
    return int(np.append(same, False).argmin())


def size_of(documents: Sequence[Document]) -> int:
    return sum(len(document.tokens) for document in documents)


def pack(
    samples: Sequence[Sequence[Document]],
    length_multiple: int,
    device: torch.device,
    reference: Tensor | None = None,
) -> MicroBatch:
    """One row, padded at its end. With a `reference` for each, the samples are pairs."""
    documents = [document for sample in samples for document in sample]
    length = size_of(documents)
    if padding := -length % length_multiple if length else length_multiple:
        zeros = np.zeros(padding, np.int64)
        documents.append(Document(zeros, zeros, zeros.astype(np.float32)))
    tokens = np.concatenate([document.tokens for document in documents])
    targets = np.concatenate([document.targets for document in documents])
    weights = np.concatenate([document.weights for document in documents])
    # With no target at all, the head must still have a gradient to reduce.
    places = np.flatnonzero(weights) if weights.any() else np.zeros(1, np.int64)
    batch = MicroBatch(
        tokens=on_device(tokens[None], device),
        targets=on_device(targets[places], device),
        weights=on_device(weights[places], device),
        documents=_where(documents, device),
        target_places=on_device(places, device),
    )
    if reference is None:
        return batch
    ends = np.cumsum([size_of(sample) for sample in samples])
    owners = on_device(np.searchsorted(ends, places, side="right"), device)
    return replace(batch, pairs=Pairs(owners, reference, torch.zeros_like(reference)))


def _where(documents: Sequence[Document], device: torch.device) -> Documents:
    sizes = [len(document.tokens) for document in documents]
    ranges = [np.arange(size) + each.shared for size, each in zip(sizes, documents, strict=True)]
    positions, queries = on_device(np.concatenate(ranges)[None], device), Spans.of(sizes, device)
    if not any(document.shared for document in documents):
        return Documents(positions, queries, queries)
    keys, start, before = [], 0, 0
    for size, document in zip(sizes, documents, strict=True):
        keys.append(np.append(before + np.arange(document.shared), start + np.arange(size)))
        start, before = start + size, start
    spans = Spans.of([len(each) for each in keys], device)
    return Documents(positions, queries, spans, on_device(np.concatenate(keys), device))
