"""The engine's layer beside the same layer in plain operations under `torch.compile`.

Both add to fp32 gradients, as in a step of several micro-batches, and they take turns pass by pass.
A first process compiles with an empty cache. A second finds it full, as after a failure.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outlast_api.model_spec import PRESETS, ModelSpec
from outlast_train.engine.allocator import keep_freed_memory
from outlast_train.model.context import Context
from outlast_train.model.decoder import DTYPES, Layer
from outlast_train.model.rope import rope_frequencies


class Figures(NamedTuple):
    engine_seconds: float
    speedups: list[float]
    """The engine's time over the compiled layer's, at the quartiles of the turns."""
    compile_seconds: float


def plain_layer(layer: Layer, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    attention, feed_forward, model = (
        layer.attention,
        layer.feed_forward,
        layer.attention.architecture,
    )

    def normed(values: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(values, gain.shape, gain, model.norm_epsilon)

    def rotated(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    inputs = normed(hidden, layer.attention_norm.weight)
    query, key, value = (
        (inputs @ weight.T).view(len(hidden) // len(cos), len(cos), -1, model.head_size)
        for weight in (attention.query, attention.key, attention.value)
    )
    heads = (each.transpose(1, 2) for each in (rotated(query), rotated(key), value))
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    hidden = hidden + mixed.transpose(1, 2).reshape(len(hidden), -1) @ attention.output.T
    inputs = normed(hidden, layer.feed_forward_norm.weight)
    gated = functional.silu(inputs @ feed_forward.gate.T) * (inputs @ feed_forward.up.T)
    return hidden + gated @ feed_forward.down.T


def both_layers(preset: str, options: argparse.Namespace) -> tuple[Tensor, list[Callable]]:
    """An input, and the engine's and the compiled function of it."""
    model, dtype = ModelSpec(preset=preset).architecture(), DTYPES[options.precision]
    model = model.model_copy(update={"vocab_size": 1})
    layer = Layer(model).to(dtype)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.02)
        weight.grad_dtype = torch.float32
    tokens = torch.zeros(options.rows, options.length, dtype=torch.int64)
    angles = torch.arange(options.length)[:, None, None] * rope_frequencies(model, tokens.device)
    tables = {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
    hidden = torch.randn(tokens.numel(), model.hidden_size, dtype=dtype, requires_grad=True)
    return hidden, [
        partial(layer, context=Context(model, tokens, None, dtype)),
        partial(torch.compile(plain_layer, fullgraph=True, dynamic=False), layer, **tables),
    ]


def measure(preset: str, options: argparse.Namespace) -> Figures:
    keep_freed_memory()
    with torch.device("cpu" if options.gpu is None else options.gpu):
        hidden, sides = both_layers(preset, options)
    gradient = torch.randn_like(hidden)

    def seconds_of(side: Callable[[Tensor], Tensor]) -> float:
        began = time.perf_counter()
        for _ in range(options.passes):
            hidden.grad = None
            side(hidden).backward(gradient)
        if hidden.is_cuda:
            torch.cuda.synchronize(hidden.device)
        return (time.perf_counter() - began) / options.passes

    _, first = map(seconds_of, sides)
    ours, theirs = np.array([list(map(seconds_of, sides)) for _ in range(options.turns)]).T
    one, other = (side(hidden).float() for side in sides)
    assert (one - other).norm() < 0.02 * one.norm(), "the two layers differ"
    quartiles = np.quantile(ours / theirs, [0.25, 0.5, 0.75]).tolist()
    return Figures(np.median(ours), quartiles, (first - np.median(theirs)) * options.passes)


def in_new_process(preset: str, options: argparse.Namespace) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, preset, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", choices=PRESETS, default=["tiny", "small"])
    add("--precision", choices=DTYPES, default="fp32")
    add("--gpu", type=int, help="its index; by default the CPU computes")
    add("--length", type=int, default=256, help="tokens in a row")
    add("--rows", type=int, default=4, help="in a micro-batch")
    add("--passes", type=int, default=2, help="in a turn")
    add("--turns", type=int, default=20)
    options = parser.parse_args()
    print("| Preset | Engine, ms | Compiled is faster by (quartiles) | Compiling, s | Cached, s |")
    print("|---|---|---|---|---|")
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
            cold, warm = in_new_process(preset, options), in_new_process(preset, options)
        speedup = "{1:.2f} ({0:.2f} to {2:.2f})".format(*warm.speedups)
        print(
            f"| {preset} | {warm.engine_seconds * 1e3:.1f} | {speedup} "
            f"| {cold.compile_seconds:.1f} | {warm.compile_seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
