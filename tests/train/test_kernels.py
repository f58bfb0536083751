"""Each hand-written operation against torch's own, in fp64, with its gradients."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outlast_train.model import context as context_module
from outlast_train.model import kernels, vocabulary
from outlast_train.model.attention import Attention
from outlast_train.model.context import Context
from outlast_train.model.decoder import Decoder, Layer
from outlast_train.model.initial import initialise
from outlast_train.model.micro_batch import micro_batch
from outlast_train.model.vocabulary import Head
from outlast_train.objectives.pretrain import pretrain_loss
from outlast_train.parallel.recompute import apply_recompute
from tests.train.jobs import MODEL, Counting

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
SIZES = st.integers(1, 40)
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 6e-2}
quick = settings(max_examples=25)


def assert_same_function(ours, theirs, dtype, *shapes, scale=1.0):
    random = torch.Generator().manual_seed(0)
    inputs = [(scale * torch.randn(shape, generator=random)).to(dtype) for shape in shapes]
    outcomes = []
    for function, precision in ((ours, dtype), (theirs, torch.float64)):
        leaves = [tensor.to(precision, copy=True).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=random.manual_seed(1)).bfloat16()
        outcomes.append([output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))])
    for actual, expected in zip(*outcomes, strict=True):
        # A gradient near zero still carries the rounding of the terms that cancel in it.
        allowed = TOLERANCES[dtype] * max(expected.abs().max().item(), 1.0)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=allowed)


@quick
@given(DTYPES, SIZES, SIZES, SIZES, st.booleans())
def test_projections(dtype, tokens, width, outputs, old_processor):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_ONEDNN_LEAST_WORK", 0)
        onednn = torch.backends.mkldnn.is_available() and not old_processor
        patch.setattr(kernels, "_onednn_is_faster", lambda: onednn)
        if old_processor:
            patch.setattr(kernels, "cpu_multiplies_bf16", lambda: False)
        assert_same_function(
            lambda hidden, *weights: torch.cat(kernels.project(hidden, *weights), 1),
            lambda hidden, *weights: hidden @ torch.cat(weights).T,
            dtype,
            *[(tokens, width), (outputs, width), (3, width)],
        )


@quick
@given(DTYPES, SIZES, st.integers(2, 70))
def test_rms_norm_and_swiglu(dtype, tokens, width):
    assert_same_function(
        lambda hidden, gain: kernels.rms_norm(hidden, gain, 0.01),
        lambda hidden, gain: functional.rms_norm(hidden, [width], gain, 0.01),
        dtype,
        *[(tokens, width), (width,)],
    )
    shapes = [(tokens, width)] * 2
    assert_same_function(kernels.swiglu, lambda a, b: functional.silu(a) * b, dtype, *shapes)


@quick
@given(DTYPES, st.integers(1, 3), st.integers(1, 200), st.sampled_from([1, 2, 4]), st.booleans())
def test_attention(dtype, rows, length, kv_heads, masked):
    model = MODEL.model_copy(update={"kv_heads": kv_heads})
    data = Counting(length=length).training(1, range(rows))
    batch = micro_batch(data, slice(None), torch.device("cpu"), masked, 1)
    attention = Attention(model)
    shapes = {name: weight.shape for name, weight in attention.named_parameters()}

    def ours(hidden, *weights):
        inputs = (4 * hidden, Context(model, batch.tokens, batch.documents, dtype))
        named = dict(zip(shapes, weights, strict=True))
        return torch.func.functional_call(attention, named, inputs)

    def theirs(hidden, *weights):
        query, key, value = ((4 * hidden @ w.T).view(rows, length, -1, 8) for w in weights[:3])
        # Scores depend on distances alone, so positions need not restart with a document.
        angles = torch.arange(length)[:, None, None] * 1e4 ** (-torch.arange(4).double() / 4)
        query, key = (torch.complex(*x.chunk(2, -1)) * (1j * angles).exp() for x in (query, key))
        key, value = (x.repeat_interleave(4 // kv_heads, 2) for x in (key, value))
        scores = torch.einsum("rqhd,rkhd->rhqk", query, key.conj()).real / 8**0.5
        segments = torch.from_numpy(data.segments * masked)[:, None]
        seen = (segments[..., None] == segments[..., None, :]).tril()
        shares = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return torch.einsum("rhqk,rkhd->rqhd", shares, value).reshape(-1, 32) @ weights[3].T

    assert_same_function(ours, theirs, dtype, (rows * length, 32), *shapes.values(), scale=0.25)


@quick
@given(DTYPES, SIZES, st.integers(2, 40), SIZES, st.sampled_from([0.3, 1.0]), st.booleans())
def test_the_head_in_any_chunks(dtype, tokens, vocab_size, chunk, scale, intel):
    head = Head(MODEL.model_copy(update={"vocab_size": vocab_size}))
    targets, weights = torch.arange(tokens) * 7 % vocab_size, (torch.arange(tokens) % 3 < 2).float()

    def ours(hidden, weight):
        return torch.func.functional_call(head, {"weight": weight}, (hidden, targets, weights))

    def theirs(hidden, weight):
        losses = functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
        return -(losses * weights).sum()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary, "_CHUNK_TOKENS", chunk)
        patch.setattr(kernels, "_CACHED_VALUES", 100)
        patch.setattr(kernels, "_mkl_is_fast", lambda: intel)
        patch.setattr(kernels, "_onednn_is_faster", lambda: False)
        assert_same_function(ours, theirs, dtype, (tokens, 8), (vocab_size, 8), scale=scale)


def test_bounds_mark_each_document_and_each_row():
    data = Counting(length=5).training(1, range(2))
    data.segments[:] = [[3, 3, 4, 4, 4], [4, 5, 5, 5, 6]]
    batch = micro_batch(data, slice(None), torch.device("cpu"), True, length_multiple=2)
    assert batch.documents.queries.bounds.tolist() == [0, 2, 6, 7, 10, 12]
    assert not batch.weights[:, 5].any()


@pytest.mark.parametrize("masked", [False, True])
def test_the_branches_for_accelerators_agree_on_shapes(monkeypatch, masked):
    monkeypatch.setattr(context_module, "_has_flash_kernel", lambda *_: True)
    with torch.device("meta"):
        decoder = Decoder(MODEL, torch.bfloat16).bfloat16()
    data = Counting().training(1, range(3))
    batch = micro_batch(data, slice(None), torch.device("meta"), masked, 1)
    decoder(None, batch, pretrain_loss).backward()
    assert all(weight.grad.shape == weight.shape for weight in decoder.parameters())


class LargestResult(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        results = operation(*args, **kwargs or {})
        sizes = [each.nbytes for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
        self.bytes = max([self.bytes, *sizes])
        return results


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_head_never_holds_whole_logits(dtype):
    tokens, vocab_size = 8192, 2000
    head = Head(MODEL.model_copy(update={"vocab_size": vocab_size})).to(dtype)
    torch.nn.init.zeros_(head.weight)
    hidden = torch.ones(tokens, MODEL.hidden_size, dtype=dtype, requires_grad=True)
    with LargestResult() as largest:
        total = head(hidden, torch.zeros(tokens, dtype=torch.int64), torch.ones(tokens))
        total.backward()
    assert total.item() == pytest.approx(-tokens * np.log(vocab_size))
    assert 0 < largest.bytes <= tokens * vocab_size * 4 / 8


def test_recompute_keeps_less_and_changes_no_gradient():
    kept, gradients = [], []
    for mode in ("none", "selective", "full"):
        layer, tokens = Layer(MODEL), torch.zeros(8, 64, dtype=torch.int64)
        for name, weight in layer.named_parameters():
            initialise(weight.detach(), name, (0, 0), weight.shape[-1], 0, 0.1)
        apply_recompute(layer, mode)
        hidden = torch.linspace(-1, 2, 512 * 32).view(512, 32).requires_grad_()
        context = Context(MODEL, tokens, None, torch.float32)
        with torch.profiler.profile(profile_memory=True) as profile:
            output = layer(hidden, context)
        kept.append(sum(event.self_cpu_memory_usage for event in profile.events()))
        gradients.append(torch.autograd.grad(output.sum(), [hidden, *layer.parameters()]))
    # Selective drops both norms' outputs and SwiGLU's.
    assert kept[0] - kept[1] >= 0.9 * 512 * (2 * MODEL.hidden_size + MODEL.ffn_size) * 4
    assert kept[2] < kept[1] / 3
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2, rtol=0, atol=0)


def test_initial_weights_are_normal_and_independent():
    def draw(name, seed):
        piece = torch.empty(500, 400)
        initialise(piece, name, (0, 0), 400, seed, std=0.5)
        return piece

    weight = draw("a", 0)
    quantiles = torch.tensor([0.001, 0.1, 0.5, 0.9, 0.999])
    expected = torch.distributions.Normal(0, 0.5).icdf(quantiles)
    torch.testing.assert_close(weight.quantile(quantiles), expected, rtol=0.02, atol=0.005)
    for other in (draw("b", 0), draw("a", 1), draw("a", 2**53), weight.roll(1), weight.roll(1, 0)):
        assert abs((weight * other).mean() / 0.25) < 0.01
