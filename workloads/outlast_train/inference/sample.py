"""Completes a prompt with a small model that a job has exported."""

import json
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer
from torch import Tensor

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_train.model import hugging_face
from outlast_train.model.decoder import Decoder
from outlast_train.model.micro_batch import MicroBatch
from outlast_train.model.vocabulary import Head


@torch.no_grad()
def complete(
    model_folder: str, prompt: str, max_new_tokens: int, temperature: float, seed: int
) -> str:
    """The text that follows `prompt`, up to the end token. A temperature of 0 is greedy."""
    config = json.loads(_read(model_folder, hugging_face.CONFIG_NAME))
    tokenizer = Tokenizer.from_buffer(_read(model_folder, "tokenizer.json"))
    decoder = load_decoder(model_folder, config)
    end_id, window = config["eos_token_id"], config["max_position_embeddings"]
    # In training, a document follows the end of the one before.
    ids = tokenizer.encode(prompt).ids or [end_id]
    known = len(tokenizer.decode(ids))
    generator = torch.Generator().manual_seed(seed)
    for _ in range(max_new_tokens):
        tokens = torch.tensor([ids[-window:]])
        logits = decoder(None, MicroBatch(tokens, tokens, tokens), _last_logits)
        chosen = _choose(logits[: tokenizer.get_vocab_size()], temperature, generator)
        if chosen == end_id:
            break
        ids.append(chosen)
    # Decoded with the prompt, because some tokenizers drop a space at the start of a text.
    return str(tokenizer.decode(ids)[known:])


def load_decoder(model_folder: str, config: dict[str, Any]) -> Decoder:
    """In fp32, on the CPU."""
    index = json.loads(_read(model_folder, hugging_face.INDEX_NAME))
    weights: dict[str, Tensor] = {}
    for shard in set(index["weight_map"].values()):
        weights |= safetensors.torch.load(_read(model_folder, shard))
    with torch.device("meta"):
        decoder = Decoder(hugging_face.architecture_of(config), torch.float32)
    state = {name: weights[hugging_face.llama_name(name)].float() for name in decoder.state_dict()}
    decoder.load_state_dict(state, assign=True)
    return decoder


def _last_logits(head: Head, hidden: Tensor, _batch: MicroBatch) -> Tensor:
    return head.weight @ hidden[-1]


def _choose(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator))


def _read(model_folder: str, name: str) -> bytes:
    try:
        return storage.read(storage.join(model_folder, name))
    except FileNotFoundError:
        raise InputError(
            f"{model_folder} has no {name}; give the model/ folder of a finished job "
            "that has a tokenizer"
        ) from None
