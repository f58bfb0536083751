"""Losses by source, norms by layer, phases and memory.

`assert_same_result` compares the first two as well, so the tests of other layouts cover them.
"""

import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.nn import functional

from outlast_train.engine import timing
from outlast_train.engine.feed import Feed
from outlast_train.model import vocabulary
from outlast_train.model.decoder import Decoder
from outlast_train.model.micro_batch import MicroBatch
from outlast_train.state.snapshot import Snapshots
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    Counting,
    assert_equal_states,
    make_job,
    make_layout,
    rewritten,
    run,
    train_rank,
    whole_state,
)
from tests.train.tuning import Chats, make_tuning_job, tune

TIED = MODEL.model_copy(update={"tied_embeddings": True})


def plain_decoder(model, checkpoint):
    decoder, state = Decoder(model, torch.float32), whole_state(checkpoint)
    for name, weight in decoder.named_parameters():
        weight.data = state[f"weight/{name}"]
    return decoder


def row_loss(decoder, tokens, targets, weights):
    tokens, targets, weights = map(torch.as_tensor, (tokens[None], targets, weights))
    batch = MicroBatch(tokens, tokens, tokens)
    logits = decoder(None, batch, lambda head, hidden, _: hidden @ head.weight.T)
    return (functional.cross_entropy(logits, targets, reduction="none") * weights).sum()


def chat_loss(decoder, chat):
    return row_loss(decoder, chat.tokens[:-1], chat.tokens[1:], chat.is_target[1:])


def second_step(job, data, start, decoder):
    """For each sample its source, its summed loss, and what it adds to the divisor."""
    if job.objective == "pretrain":
        batch = data.training(2, range(job.training.global_batch_size))
        for row, (source, _) in enumerate(batch.sample_ids):
            arrays = batch.tokens[row], batch.targets[row], batch.weights[row]
            yield source, row_loss(decoder, *arrays), batch.weights[row].sum()
        return
    ids = data.training_ids(2)
    for (source, _), sample in zip(ids, data.training.read(ids), strict=True):
        if job.objective == "sft":
            yield source, chat_loss(decoder, sample[0]), sample[0].is_target.sum()
        else:
            chosen, rejected = (chat_loss(start, c) - chat_loss(decoder, c) for c in sample)
            yield source, -functional.logsigmoid(job.training.beta * (chosen - rejected)), 1


def in_small_chunks(*arguments):
    vocabulary._CHUNK_TOKENS = 5
    return train_rank(*arguments)


@pytest.mark.parametrize(
    ("objective", "model", "layout", "rank"),
    [
        ("pretrain", TIED, make_layout(tp=2, stages=(2, 1)), in_small_chunks),
        ("pretrain", MODEL, make_layout(), train_rank),
        ("sft", TIED, make_layout(dp=2), in_small_chunks),
        ("dpo", MODEL, make_layout(dp=2, micro=1), train_rank),
    ],
    ids=["tied-tp2-pp2", "pretrain", "sft", "dpo"],
)
def test_sources_and_layers_match_plain_torch(tmp_path, objective, model, layout, rank):
    job = make_tuning_job(objective, model, steps=2, sources=256, learning_rate=1e-2)
    data = Counting(length=job.data.sequence_length) if objective == "pretrain" else Chats(job)
    ours = tune(tmp_path, job, layout, samples=data, rank=rank, save_at=(1,))
    start = rewritten(tmp_path, make_job(model), ONE_PROCESS) if objective == "dpo" else None
    decoder, result = plain_decoder(model, ours.checkpoints[1]), ours.results[1]
    losses, terms = defaultdict(int), defaultdict(int)
    for source, loss, count in second_step(
        job, data, start and plain_decoder(model, start), decoder
    ):
        losses[source] += loss
        terms[source] += int(count)
    expected = {source: losses[source].item() / count for source, count in terms.items() if count}
    assert np.ptp(list(expected.values())) > 1e-3
    assert result.details.source_losses == pytest.approx(expected, rel=1e-5)
    mean = np.average([result.details.source_losses[s] for s in terms], weights=[*terms.values()])
    assert mean == pytest.approx(result.loss, rel=1e-12)

    (sum(losses.values()) / sum(terms.values())).backward()
    tail = [decoder.norm] if model.tied_embeddings else [decoder.norm, decoder.head]
    layers = {"embedding": decoder.embedding, **decoder.layers, "head": torch.nn.ModuleList(tail)}
    norms = {
        name: torch.cat([weight.grad.flatten() for weight in layer.parameters()]).norm().item()
        for name, layer in layers.items()
    }
    assert list(result.details.layer_grad_norms) == ["embedding", "0", "1", "2", "head"]
    assert result.details.layer_grad_norms == pytest.approx(norms, rel=1e-4)
    whole = np.linalg.norm(list(result.details.layer_grad_norms.values()))
    assert whole == pytest.approx(result.grad_norm, rel=1e-12)


@pytest.mark.parametrize("objective", ["pretrain", "sft", "dpo"])
def test_telling_sources_apart_changes_no_bit(tmp_path, objective):
    one, several = (make_tuning_job(objective, steps=2, sources=count) for count in (1, 3))
    data = Counting(length=one.data.sequence_length) if objective == "pretrain" else Chats(one)
    plain, split = (
        tune(tmp_path / name, job, make_layout(), samples=data, rank=in_small_chunks)
        for name, job in (("one", one), ("several", several))
    )
    assert_equal_states(split.last, plain.last)
    for ours, theirs in zip(split.results, plain.results, strict=True):
        assert (ours.loss, ours.grad_norm) == (theirs.loss, theirs.grad_norm)
        assert theirs.details.source_losses == {0: theirs.loss}


def with_a_clock_that_only_waits_move(attempt, host, batches, device):
    clock = SimpleNamespace(seconds=0, perf_counter=lambda: clock.seconds)

    def delay(owner, name, seconds):
        def delayed(*arguments, **options):
            clock.seconds += seconds
            return original(*arguments, **options)

        original = getattr(owner, name)
        setattr(owner, name, delayed)

    timing.time = clock
    delay(Feed, "training", 1)
    delay(Decoder, "forward", 2)
    delay(type(host), "wishes", 4)
    delay(Snapshots, "wait_for_copy", 8)
    delay(Snapshots, "start", 16)
    delay(type(host), "step_done", 32)
    train_rank(attempt, host, batches, device)
    host.resident = psutil.Process().memory_info().rss
    return host


def test_each_wait_counts_for_its_phase_and_none_is_lost(tmp_path):
    rank = with_a_clock_that_only_waits_move
    finished = run(tmp_path, make_job(steps=3), ONE_PROCESS, rank=rank, save_at=(1,))
    usual = {"data": 1, "passes": 2, "reduce": 4, "snapshot": 8, "update": 32}
    assert [result.details.phase_seconds for result in finished.results] == [
        usual | {"update": 0},
        usual | {"snapshot": 24},
        usual | {"validation": 4},
    ]
    (host,) = finished.hosts
    assert host.vitals.memory_bytes == pytest.approx(host.resident, rel=0.5)


def test_a_phase_that_the_device_has_not_finished_comes_with_a_later_step(monkeypatch):
    moments, reached = itertools.count(), 1
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=moments.__next__))
    monkeypatch.setattr(timing._HostEvent, "query", lambda event: event._seconds <= reached)
    clock = timing.PhaseClock(torch.device("cpu"))
    for phase in ("update", "data", "passes"):
        clock.enter(phase)
    assert clock.take_seconds() == {"data": 1}
    reached = 3
    assert clock.take_seconds() == {"update": 1, "data": 1}
    assert clock.take_seconds() == {}
