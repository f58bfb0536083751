"""Conversations and pairs for small fine-tuning jobs."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch.distributed as dist

from outlast_core.attempt import Wishes
from outlast_core.data.order import TrainingOrder
from outlast_core.data.samples import Conversation
from tests.train.jobs import MODEL, assert_same_result, make_job, run, train_rank

LENGTH = 41


def make_tuning_job(objective, model=MODEL, length=LENGTH, **training):
    job = make_job(model, length=length, **{"learning_rate": 1e-3} | training)
    return job.model_copy(update={"objective": objective})


@dataclass(frozen=True)
class ChatSet:
    """Of very uneven lengths. A reply counts upward, but a rejected one soon turns downward."""

    sizes: list
    pairs: bool
    length: int
    vocab_size: int
    seed: int

    def lengths(self, ids):
        return np.array([sum(len(c.tokens) for c in sample) for sample in self.read(ids)])

    def read(self, ids):
        return [self._sample(np.random.default_rng([self.seed, *id])) for id in ids]

    def _sample(self, random):
        prompt = random.integers(self.vocab_size, size=random.integers(1, self.length // 2))
        # A pair's prompt has no target; a conversation's has those of earlier replies.
        earlier = (random.random(len(prompt)) < 0.3) & (np.arange(len(prompt)) > 0)
        sample = []
        for stride in (1, -1)[: 1 + self.pairs]:
            strides = np.full(random.integers(1, self.length - len(prompt) + 1), stride)
            strides[: min(random.integers(3), len(strides) - 1)] = 1
            reply = (prompt[-1] + strides.cumsum()) % self.vocab_size
            is_target = np.append(earlier & (not self.pairs), np.ones(len(reply), bool))
            sample.append(Conversation(np.append(prompt, reply), is_target))
        return tuple(sample)


class Chats:
    def __init__(self, job, sizes=(40, 23), held_out=9):
        shape = job.objective == "dpo", job.data.sequence_length, job.model.vocab_size
        self.training = ChatSet(list(sizes), *shape, seed=0)
        self.validation = ChatSet([held_out] if held_out else [], *shape, seed=1)
        self.batch_size = job.training.global_batch_size

    def training_ids(self, batch):
        order = TrainingOrder(self.training.sizes, self.training.sizes, 0)
        return [order[(batch - 1) * self.batch_size + row] for row in range(self.batch_size)]

    def validation_ids(self):
        return [(0, index) for index in range(sum(self.validation.sizes))]


@dataclass(frozen=True)
class Tuning:
    """A rank whose output outlives its run, and whose host counts the reference's batches."""

    output: object
    rank: object = train_rank
    stop_in_pass: int | None = None

    def __call__(self, attempt, host, samples, device):
        def wishes():
            if "loaded" in host.milestones:
                return in_training()
            host.reference_batches += 1
            is_last = attempt.layout.world_size - 1 == dist.get_rank()
            return Wishes(stop=is_last and host.reference_batches == self.stop_in_pass)

        host.reference_batches, in_training, host.wishes = 0, host.wishes, wishes
        self.rank(attempt.model_copy(update={"output": str(self.output)}), host, samples, device)
        del host.wishes
        return host


def tune(
    output, job, layout, start=None, samples=None, rank=train_rank, stop_in_pass=None, **options
):
    output.mkdir(exist_ok=True)
    rank = Tuning(output, rank, stop_in_pass)
    return run(output, job, layout, start, samples or Chats(job), rank=rank, **options)


def assert_same_tuning(results, reference, tolerance=1e-4):
    assert_same_result(results, reference, tolerance)
    expected = {result.step: result for result in reference}
    for ours in results:
        for prefix in ("reward_", "validation_reward_"):
            margin, theirs = (getattr(r, f"{prefix}margin") for r in (ours, expected[ours.step]))
            assert (margin is None) == (theirs is None)
            assert (margin or 0) == pytest.approx(theirs or 0, rel=tolerance, abs=tolerance)
        # In the first step every margin is 0, give or take rounding.
        if tolerance <= 1e-4 and ours.step > 1:
            assert ours.reward_accuracy == expected[ours.step].reward_accuracy
            assert ours.validation_reward_accuracy == expected[ours.step].validation_reward_accuracy
