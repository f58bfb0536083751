"""Pretraining, SFT and DPO of a small model on real data, and what must come of them."""

import json
import math

import pytest

from outlast_core import storage
from outlast_core.output.history import read_history
from tests.jobs import TEXT, small_job

PAIRS = 64


def store_data(shared, folder):
    """`folder` is a path or a URI."""
    chats = json.loads((shared / "data/sft/fastchat_identity.sharegpt.json").read_bytes())
    pairs = (shared / "data/preference/oasst_zh.messages.jsonl").read_bytes().splitlines(True)
    files = {
        "text.txt": (TEXT / "decoder.py").read_bytes(),
        "chats.json": json.dumps([chat for n, chat in enumerate(chats) if n % 20]).encode(),
        "held-out.json": json.dumps(chats[::20]).encode(),
        "pairs.jsonl": b"".join(pairs[:PAIRS]),
    }
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content)


def chain(folder, steps=(30, 300, 40), **sections):
    """The jobs base, chat and dpo, on what `store_data` has put in the folder."""

    def job(kind, name, model, sources, validation, **training):
        data = {
            "sequenceLength": 256,
            "sources": [{"uri": f"{folder}/{sources}"}],
            "validation": [{"uri": f"{folder}/{validation}"}],
        }
        training |= {"globalBatchSize": 7, "precision": "fp32", "validationSamples": PAIRS}
        spec = {"model": model, "data": data, "training": training} | sections
        return small_job(f"{folder}/{name}", **spec) | {"kind": kind, "metadata": {"name": name}}

    def after(kind, name):
        return {"fromJob": {"kind": kind, "name": name}}

    shape = {"layers": 2, "hiddenSize": 64, "heads": 4, "kvHeads": 2, "ffnSize": 128}
    new = {"shape": shape, "tokenizer": "bytes", "initStd": 0.05}
    base, chat, dpo = ({"steps": count, "learningRate": 3e-3} for count in steps)
    return [
        job("PretrainJob", "base", new, "text.txt", "text.txt", **base),
        job("SFTJob", "chat", after("PretrainJob", "base"), "chats.json", "held-out.json", **chat),
        # Its validation data is its training data, so the last measurement is over every pair.
        job("DPOJob", "dpo", after("SFTJob", "chat"), "pairs.jsonl", "pairs.jsonl", **dpo),
    ]


def as_file(jobs):
    return "\n---\n".join(map(json.dumps, jobs))


def assert_chain_has_learnt(folder, scratch):
    held_out = [
        s["validationLoss"] for s in read_history(f"{folder}/chat") if "validationLoss" in s
    ]
    dpo = read_history(f"{folder}/dpo")
    files, path = storage.locate(f"{folder}/chat/model")
    files.get(path, str(scratch / "chat-model"), recursive=True)
    replies = _replies(scratch / "chat-model", ["Who are you?", "Goodbye", "Are you ChatGPT?"])
    print(f"held-out loss {held_out}; replies {replies}; DPO ends with {dpo[-1]}")

    assert held_out[-1] < held_out[0] / 2
    assert all(reply.endswith("<|endoftext|>") for reply in replies)
    assert dpo[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert dpo[-1]["validationRewardAccuracy"] > 0.8


def _replies(folder, prompts):
    """As `transformers` gives them, with only what the model's folder says."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (a.from_pretrained(folder) for a in (AutoModelForCausalLM, AutoTokenizer))
    replies = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        (tokens,) = model.generate(**inputs, max_new_tokens=200, do_sample=False)
        replies.append(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :]))
    return replies
