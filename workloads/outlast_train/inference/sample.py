"""Completes a prompt as plain text."""

from dataclasses import replace

from tokenizers import Tokenizer

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.weights.pinning import Pinned, pin_weights
from outlast_train.inference.generation import Generator, Sampling
from outlast_train.inference.loading import load_decoder


def complete(model: str, prompt: str, max_new_tokens: int, temperature: float, seed: int) -> str:
    """The text that follows `prompt`, up to a stop token. A temperature of 0 is greedy."""
    pinned = pin_weights(model, "MODEL")
    tokenizer = read_tokenizer(pinned)
    sampling = Sampling(max_new_tokens, temperature, seed=seed)
    generator = Generator(load_decoder(pinned), pinned.stop_ids, known_ids(tokenizer), sampling)
    return continuation(generator, tokenizer, prompt)


def read_tokenizer(pinned: Pinned) -> Tokenizer:
    uri = storage.join(pinned.tokenizer, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_buffer(storage.read(uri))
    except FileNotFoundError:
        raise InputError(f"{pinned.source.uri} has no tokenizer.json") from None
    except ValueError as error:
        raise InputError(f"{uri} is not a tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def known_ids(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values(), default=0)) + 1


def continuation(generator: Generator, tokenizer: Tokenizer, prompt: str) -> str:
    """Whenever the model's context is full, the older half of it is forgotten."""
    # In training, a document follows the end of the one before.
    ids = tokenizer.encode(prompt).ids or list(generator.stop_ids)[:1]
    if not ids:
        raise InputError("the prompt is empty, and the model has no token to start from")
    known, sampling = len(tokenizer.decode(ids)), generator.sampling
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
    return str(tokenizer.decode(ids)[known:])
