"""Completes a prompt as plain text."""

from dataclasses import replace
from functools import partial

from tokenizers import Tokenizer

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.tokenizer import read_tokenizer, size_of
from outlast_core.weights.pinning import Pinned, pin_weights
from outlast_train.inference.generation import Generator, Sampling
from outlast_train.inference.loading import load_decoder


def complete(model: str, prompt: str, max_new_tokens: int, temperature: float, seed: int) -> str:
    """The text that follows `prompt`, up to a stop token. A temperature of 0 is greedy."""
    pinned = pin_weights(model, "MODEL")
    tokenizer = tokenizer_of(pinned)
    sampling = Sampling(max_new_tokens, temperature, seed=seed)
    generator = Generator(load_decoder(pinned), pinned.stop_ids, size_of(tokenizer), sampling)
    return continuation(generator, tokenizer, prompt)


def tokenizer_of(pinned: Pinned) -> Tokenizer:
    uri = storage.join(pinned.tokenizer, "tokenizer.json")
    return read_tokenizer(uri, "MODEL", f"{pinned.source.uri} needs a tokenizer.json")


def continuation(generator: Generator, tokenizer: Tokenizer, prompt: str) -> str:
    """Whenever the model's context is full, the older half of it is forgotten."""
    # In training, a document follows the end of the one before.
    ids = tokenizer.encode(prompt).ids or list(generator.stop_ids)[:1]
    if not ids:
        raise InputError("the prompt is empty, and the model has no token to start from")
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    known, sampling = len(decode(ids)), generator.sampling
    end = len(ids) + sampling.max_new_tokens
    context = max(generator.decoder.architecture.max_positions or end, 2)
    while len(ids) < end:
        recent = ids if len(ids) < context else ids[-(context // 2) :]
        [[reply]] = replace(generator, sampling=sampling).replies([recent])
        ids += reply.tokens
        if reply.stopped or not reply.tokens:
            break
        sampling = replace(sampling, max_new_tokens=end - len(ids), seed=sampling.seed + 2**64)
    # Decoded with the prompt, because some tokenizers drop a space at the start of a text.
    return str(decode(ids)[known:])
