"""The micro-batches that take the most memory."""

import numpy as np
import torch

from outlast_core.data.batch import Batch
from outlast_core.data.samples import Conversation
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import micro_batch_tokens
from outlast_core.planning.workload import Workload
from outlast_train.engine.packing import documents_of, pack
from outlast_train.model.micro_batch import MicroBatch, micro_batch


def heaviest_batches(work: Workload, layout: Layout, device: torch.device) -> list[MicroBatch]:
    """One of each kind that may be the heaviest."""
    length, tokens = work.sequence_length, micro_batch_tokens(work, layout)
    if not work.conversations:
        zeros = np.zeros((tokens // length, length), np.int64)
        rows = Batch(zeros, zeros, zeros.astype(np.float32), zeros, zeros, zeros[:, :2])
        return [micro_batch(rows, slice(None), device, work.mask_between_documents, layout.tp)]

    def row(samples: list[tuple[Conversation, ...]]) -> MicroBatch:
        reference = torch.zeros(len(samples), dtype=torch.float64, device=device)
        documents = [documents_of(sample) for sample in samples]
        return pack(documents, layout.tp, device, reference if work.has_pairs else None)

    sides = range(work.conversations)
    sizes = _cut(tokens // work.conversations, length)
    batches = [row([tuple(_conversation(size, 1, side) for side in sides) for size in sizes])]
    room = min(work.room(layout.micro_batch_size), tokens)
    # A prompt that a pair shares costs more than other tokens, but never twice as much.
    if work.has_pairs and 2 * room > tokens:
        sizes = _cut(room, length)
        prompts = [tuple(_conversation(size, size - 1, side) for side in sides) for size in sizes]
        batches.append(row(prompts))
    return batches


def _cut(tokens: int, longest: int) -> list[int]:
    return [max(min(longest, tokens - start), 2) for start in range(0, tokens, longest)]


def _conversation(size: int, prompt: int, side: int) -> Conversation:
    """The two sides of a pair have only the prompt in common."""
    is_target = np.arange(size) >= prompt
    return Conversation(is_target * np.int64(side + 1), is_target)
