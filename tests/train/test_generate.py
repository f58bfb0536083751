"""Generation with a cache, and `outlast generate`, against `transformers`."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

from outlast.main import app
from outlast_api.errors import InputError
from outlast_api.model_spec import ModelSpec
from outlast_core.data.chat.layouts import pair_of
from outlast_core.data.tokenizer import load_tokenizer
from outlast_core.weights.pinning import pin_weights
from outlast_train.inference import generation
from outlast_train.inference.generation import Generator, Reply, Sampling, choose
from outlast_train.inference.loading import load_decoder
from tests.corpus.chats import reply as assistant
from tests.train.families import FAMILIES, load_export, random_model

PROMPTS = [[5], list(range(20, 50)), [9, 8, 7, 6], [9, 8, 7, 6], list(range(60, 75))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant>{% endif %}"
)


def generator_of(model, folder, stop_ids, sampling):
    model.save_pretrained(folder)
    return Generator(load_decoder(pin_weights(str(folder))), stop_ids, 101, sampling)


def greedy(model, prompt, count, stop_ids):
    """Without a cache, and one prompt at a time."""
    ids = list(prompt)
    while len(ids) < len(prompt) + count:
        if (token := int(model(torch.tensor([ids])).logits[0, -1].argmax())) in stop_ids:
            break
        ids.append(token)
    return ids[len(prompt) :]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_greedy_batch_is_that_of_transformers(family, tmp_path, monkeypatch):
    """Mistral's window is shorter than these, and the prompts are read in several parts."""
    monkeypatch.setattr(generation, "_PROMPT_TOKENS_AT_ONCE", 32)
    model = random_model(family)
    stop_ids = greedy(model, PROMPTS[2], 3, ())[-1:]
    generator = generator_of(model, tmp_path, stop_ids, Sampling(16, temperature=0))
    replies = [reply for [reply] in generator.replies(PROMPTS)]
    assert [reply.tokens for reply in replies] == [greedy(model, p, 16, stop_ids) for p in PROMPTS]
    assert [reply.stopped for reply in replies] == [len(reply.tokens) < 16 for reply in replies]
    assert {reply.stopped for reply in replies} == {True, False}


def test_replies_follow_the_seed_and_not_the_batching(tmp_path):
    generator = generator_of(random_model("qwen2"), tmp_path, range(5), Sampling(12, 1.0))
    drawn = list(generator.replies(PROMPTS, 3))
    assert len({tuple(reply.tokens) for replies in drawn for reply in replies}) > 12
    for size in 1, 4:
        assert list(replace(generator, batch_size=size).replies(PROMPTS, 3)) == drawn
    assert list(replace(generator, sampling=Sampling(12, 1.0, seed=1)).replies(PROMPTS, 3)) != drawn


def test_a_reply_ends_with_the_context(tmp_path):
    model = random_model("llama", max_position_embeddings=100)
    generator = generator_of(model, tmp_path, (), Sampling(500, temperature=0))
    [short], [full] = generator.replies([[5], [1] * 100])
    assert (short.tokens, full.tokens) == (greedy(model, [5], 99, ()), [])


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(temperature=1.0), [0.2, 0.0, 0.5, 0.3]),
        (Sampling(temperature=0.5), [4 / 38, 0.0, 25 / 38, 9 / 38]),
        (Sampling(temperature=1.0, top_p=0.6), [0.0, 0.0, 5 / 8, 3 / 8]),
        (Sampling(temperature=1.0, top_p=0.0), [0.0, 0.0, 1.0, 0.0]),
        (Sampling(temperature=1e-300), [0.0, 0.0, 1.0, 0.0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(sampling, shares):
    logits = torch.tensor([0.2, 1e-30, 0.5, 0.3]).log().repeat(1000, 1)
    chosen = choose(logits, torch.arange(1000).double() / 1000, sampling)
    assert (chosen.bincount(minlength=4) / 1000).tolist() == pytest.approx(shares, abs=2e-3)


def generate(*arguments, **options):
    arguments = ["generate", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False, **options).stdout


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    settings = {"vocab_size": 257, "max_position_embeddings": 256, "eos_token_id": 256}
    model = random_model("qwen2", **settings)
    # So that it says only ASCII, which survives decoding.
    model.lm_head.weight.data[:33] = model.lm_head.weight.data[127:] = 0
    model.save_pretrained(folder)
    files = load_tokenizer(ModelSpec(preset="tiny")).files({"chat_template": TEMPLATE})
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def their_reply(folder, messages, count=6):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(greedy(load_export(folder), ids, count, [tokenizer.eos_token_id]))


def turns(*texts):
    roles = ("system", "user", "assistant", "user")
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


GREEDY = ("--temperature=0", "--max-new-tokens=6")


def test_the_command_completes_and_chats(chat_model):
    expected = bytes(greedy(load_export(chat_model), b"Once", 6, ())).decode()
    assert generate(chat_model, "Once", *GREEDY) == expected + "\n"
    said = generate(chat_model, "--chat", "--system=Be brief", *GREEDY, input="Hi\r\n\nMore\n")
    first, second = said.splitlines()
    assert first == their_reply(chat_model, turns("Be brief", "Hi"))
    assert second == their_reply(chat_model, turns("Be brief", "Hi", first, "More"))


def test_the_command_draws_replies_to_a_file(chat_model, tmp_path):
    records = [{"prompt": "Why?"}, {"messages": turns("Own", "Hi", "A reply to leave off")}]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    said = generate(chat_model, "--prompts", file, "--replies=2", "--system=Default", *GREEDY)
    assert list(map(json.loads, said.splitlines())) == [
        {
            "prompt": prompt,
            "replies": [{**assistant(their_reply(chat_model, prompt)), "stopped": False}] * 2,
        }
        for prompt in (turns("Default", "Why?"), turns("Own", "Hi"))
    ]
    drawn = json.loads(said.splitlines()[0])
    pair = pair_of({**drawn, "chosen": drawn["replies"][0], "rejected": "No"})
    assert pair.conversations[0] == [*drawn["prompt"], assistant(drawn["replies"][0]["content"])]


def test_special_tokens_stay_in_a_reply(chat_model, monkeypatch):
    monkeypatch.setattr(Generator, "replies", lambda *_: [[Reply([65, 256, 66], stopped=True)]])
    for mode in [], ["--chat"]:
        assert generate(chat_model, "Hi", *mode) == "A<|endoftext|>B\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a PROMPT, --chat or --prompts"),
        (["a", "--prompts=b.jsonl"], "either"),
        (["a", "--replies=2"], "--replies needs"),
        (["a", "--system=b"], "--system needs"),
        (["a", "--temperature=inf"], "finite"),
        (["a\udcff"], "not UTF-8"),
        (["--prompts=absent.jsonl"], "--prompts: .*absent.jsonl does not exist"),
        (["--chat", "long " * 60], "fills the model's context"),
    ],
)
def test_wrong_arguments_are_explained(chat_model, arguments, message):
    with pytest.raises(InputError, match=message):
        generate(chat_model, *arguments)


@pytest.mark.long
def test_smollm2_replies_as_in_transformers():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    said = generate(f"hf://{name}", "--chat", question, "--temperature=0")
    assert said == their_reply(name, [{"role": "user", "content": question}], 50) + "\n"
    assert "Paris" in said
