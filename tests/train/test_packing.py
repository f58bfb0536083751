"""A packed row computes what its samples would, each on its own."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from outlast_core.data.samples import Conversation
from outlast_train.engine.packing import documents_of, pack, size_of, spread
from outlast_train.engine.sample_reader import SampleReader
from outlast_train.model import context as context_module
from outlast_train.model import vocabulary
from outlast_train.model.context import Context, attend
from outlast_train.model.decoder import Decoder
from outlast_train.model.micro_batch import MicroBatch
from outlast_train.model.vocabulary import Head
from outlast_train.objectives.dpo import dpo_loss
from outlast_train.objectives.sft import sft_loss
from outlast_train.parallel.pieces import Place
from tests.train.jobs import MODEL, make_layout
from tests.train.test_kernels import DTYPES, SIZES, LargestResult, assert_same_function
from tests.train.tuning import LENGTH, Chats, make_tuning_job

CPU = torch.device("cpu")
quick = settings(max_examples=25)


def chat(*tokens):
    """A negative number is a target."""
    return Conversation(np.abs(tokens), np.array(tokens) < 0)


# So few kinds of token that two conversations often start alike, or one is the other's start.
CHATS = st.builds(
    lambda first, rest, last: chat(first, *rest, last),
    st.sampled_from([1, 1, 1, 2]),
    st.lists(st.sampled_from([1, 1, -1, -2]), max_size=6),
    st.sampled_from([-1, -2]),
)


@pytest.fixture(scope="module")
def decoder():
    decoder, random = Decoder(MODEL, torch.float32), torch.Generator().manual_seed(0)
    for weight in decoder.parameters():
        torch.nn.init.normal_(weight, float(weight.ndim == 1), 0.2, generator=random)
    return decoder


def log_probability(decoder, conversation):
    tokens = torch.from_numpy(conversation.tokens)[None]
    batch = MicroBatch(tokens, tokens, tokens)
    logits = decoder(None, batch, lambda head, hidden, _: hidden @ head.weight.T)
    losses = functional.cross_entropy(logits[:-1], tokens[0, 1:], reduction="none")
    return -losses[conversation.is_target[1:]].sum().double()


def assert_same_loss(decoder, ours, theirs):
    weights = list(decoder.parameters())
    outcomes = [(loss, *torch.autograd.grad(loss, weights)) for loss in (ours, theirs)]
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@quick
@given(st.lists(CHATS, min_size=1, max_size=3), st.integers(1, 4))
def test_packed_conversations(decoder, chats, multiple):
    batch = pack([documents_of((each,)) for each in chats], multiple, CPU)
    assert 0 <= batch.tokens.numel() - sum(len(each.tokens) - 1 for each in chats) < multiple
    assert batch.tokens.numel() % multiple == 0
    assert len(batch.targets) == sum(each.is_target.sum() for each in chats)
    theirs = -sum(log_probability(decoder, each) for each in chats)
    assert_same_loss(decoder, decoder(None, batch, sft_loss), theirs)


@quick
@given(st.lists(st.tuples(CHATS, CHATS), min_size=1, max_size=3), st.integers(1, 4))
@example([(chat(1, 2, -3), chat(1, 2, -3))], 1)
@example([(chat(1, 2, -3), chat(1, 2, -3, -4)), (chat(1, 2, -3, -4), chat(1, 2, -3))], 2)
@example([(chat(1, -2, 3, -4), chat(1, 2, 3, -5)), (chat(1, 1, -2, -3), chat(1, 1, -2, -4))], 3)
def test_packed_pairs(decoder, pairs, multiple):
    reference = torch.linspace(-1, 2, len(pairs), dtype=torch.float64)
    batch = pack(list(map(documents_of, pairs)), multiple, CPU, reference)
    ours = decoder(None, batch, lambda *inputs: dpo_loss(*inputs, beta=0.5))
    log_odds = [log_probability(decoder, a) - log_probability(decoder, b) for a, b in pairs]
    gains = torch.stack(log_odds) - reference
    torch.testing.assert_close(batch.pairs.gains, gains, rtol=0, atol=1e-4)
    assert_same_loss(decoder, ours, -functional.logsigmoid(0.5 * gains).sum())


def long_pair(prompt, chosen, rejected):
    return documents_of(
        (chat(*[1] * prompt, *[-2] * chosen), chat(*[1] * prompt, *[-3] * rejected))
    )


def test_a_prompt_is_computed_once():
    assert size_of(long_pair(100, 7, 5)) == 99 + 7 + 5


@quick
@given(DTYPES, st.lists(st.tuples(*[st.integers(1, 150)] * 3), min_size=1, max_size=3))
def test_attention_after_a_shared_prompt(dtype, sizes):
    batch = pack([long_pair(*each) for each in sizes], 1, CPU)
    length = batch.tokens.numel()
    seen, start = torch.zeros(length, length, dtype=torch.bool), 0
    for prompt, chosen, rejected in sizes:
        middle, end = start + prompt - 1 + chosen, start + prompt - 1 + chosen + rejected
        seen[start:end, start:end] = True
        seen[middle:end, start + prompt - 1 : middle] = False
        start = end

    def ours(*heads):
        return attend(*heads, Context(MODEL, batch.tokens, batch.documents, dtype))

    def theirs(*heads):
        transposed = (each.transpose(1, 2) for each in heads)
        mixed = functional.scaled_dot_product_attention(*transposed, seen.tril(), enable_gqa=True)
        return mixed.transpose(1, 2)

    assert_same_function(ours, theirs, dtype, *[(1, length, heads, 8) for heads in (4, 2, 2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_grows_with_the_square_of_a_row(dtype):
    batch = pack([long_pair(30, 10, 11)] * 80, 1, CPU)
    heads = torch.ones(*batch.tokens.shape, 4, 8, dtype=dtype, requires_grad=True)
    with LargestResult() as largest:
        context = Context(MODEL, batch.tokens, batch.documents, dtype)
        attend(heads, heads, heads, context).sum().backward()
    assert largest.bytes <= 2 * heads.nbytes


def test_the_branch_for_accelerators_agrees_on_shapes(monkeypatch):
    monkeypatch.setattr(context_module, "_has_flash_kernel", lambda *_: True)
    with torch.device("meta") as meta:
        decoder = Decoder(MODEL, torch.bfloat16).bfloat16()
        batch = pack([long_pair(9, 2, 3)] * 2, 4, meta, torch.zeros(2, dtype=torch.float64))
    decoder(None, batch, lambda *inputs: dpo_loss(*inputs, beta=0.1)).backward()
    assert all(weight.grad.shape == weight.shape for weight in decoder.parameters())


@quick
@given(DTYPES, SIZES, st.integers(2, 40), SIZES, st.integers(1, 3))
def test_log_probabilities_whether_logits_are_kept_or_not(dtype, tokens, vocab_size, chunk, kept):
    head = Head(MODEL.model_copy(update={"vocab_size": vocab_size}))
    targets = torch.arange(tokens) * 7 % vocab_size
    del head.weight

    def ours(hidden, weight):
        head.weight = weight
        return head.log_probabilities(hidden, targets)

    def theirs(hidden, weight):
        return -functional.cross_entropy(hidden @ weight.T, targets, reduction="none")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary, "_CHUNK_TOKENS", chunk)
        patch.setattr(vocabulary, "_CHUNK_BYTES", kept * chunk * vocab_size * dtype.itemsize)
        assert_same_function(ours, theirs, dtype, (tokens, 8), (vocab_size, 8), scale=0.5)


@given(st.lists(st.integers(1, 100), max_size=40), st.integers(1, 6), st.integers(50, 300))
def test_spreading_is_even_and_keeps_to_the_capacity(sizes, bins, capacity):
    free, bounded = spread(sizes, bins), spread(sizes, bins, capacity)
    for contents in (free, bounded):
        assert sorted(index for each in contents for index in each) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in each) for each in free]
    assert len(loads) == bins
    assert max(loads) - min(loads) <= max(sizes, default=0)
    assert all(len(each) == 1 or sum(sizes[i] for i in each) <= capacity for each in bounded)


def reader_of(job, layout, replica):
    groups = SimpleNamespace(place=Place(0, replica, 0))
    stage = SimpleNamespace(layout=layout, groups=groups, device=CPU)
    reference = SimpleNamespace(of=lambda ids, held_out: np.zeros(len(ids)))
    return SampleReader(Chats(job), job, stage, reference if job.objective == "dpo" else None)


def test_no_replica_always_gets_the_shortest_sample():
    job, layout = make_tuning_job("sft", global_batch_size=4), make_layout(dp=4)
    totals = [
        sum(reader.training(batch)().micro_batches[0].tokens.numel() for batch in range(1, 41))
        for reader in (reader_of(job, layout, replica) for replica in range(4))
    ]
    assert max(totals) < 1.4 * min(totals)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_replicas_get_even_shares_in_micro_batches_that_fit(objective):
    job, layout = make_tuning_job(objective, global_batch_size=48), make_layout(dp=3, tp=3)
    loads = []
    for replica in range(layout.dp):
        share = reader_of(job, layout, replica).training(1)()
        lengths = [batch.tokens.numel() for batch in share.micro_batches]
        assert max(lengths) <= layout.micro_batch_size * LENGTH < 1.5 * np.mean(lengths)
        loads.append(sum(lengths))
    assert max(loads) < 1.1 * min(loads)
