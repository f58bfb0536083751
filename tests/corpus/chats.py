"""Small fine-tuning jobs, tokenizers and templates for the tests of conversations."""

import functools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from outlast_api.job import SPECS
from outlast_core.data.chat.encoder import open_chat
from outlast_core.data.chat.examples import Entry, serialised
from outlast_core.data.chat.layouts import conversation_of
from outlast_core.data.chat.stored import open_samples
from outlast_corpus.prepare import prepare_data
from outlast_corpus.preview import runs
from tests.corpus.jobs import put

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|call|>"]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_CORPUS = [
    "User: one two\n\nAssistant: three four five\n\n",
    "assistant user system 你好 <|end",
] * 9


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


@functools.cache
def tokenizer_json(kind="bytes"):
    """Adds <s> to a text. `spaces` is in the style of SentencePiece, and its tokens strip."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = list(map(chr, range(10, 127)))
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_special_tokens([AddedToken(t, rstrip=kind == "spaces") for t in SPECIAL])
    tokenizer.add_tokens(["<think>", "</think>", "<|plain|>"])
    begin = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=begin)
    return tokenizer.to_str()


def tokenizer_folder(folder, template=None, kind="bytes", **config):
    put(folder / "tokenizer.json", tokenizer_json(kind))
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", **config}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    put(folder / "tokenizer_config.json", json.dumps(config))
    return str(folder)


def chat_encoder(folder, template=None, kind="bytes", **config):
    return open_chat(tokenizer_folder(folder, template, kind, **config))


def encode(encoder, record, length=10_000, layout=conversation_of):
    """`record` may be a list of messages."""
    record = {"messages": record} if isinstance(record, list) else record
    return encoder.encode([Entry("the record", serialised(layout(record)))], length)[0]


def marked(encoder, conversation):
    return "".join(f"«{text}»" if target else text for text, target in runs(conversation, encoder))


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def spec(output, *sources, objective="sft", model=None, validation=(), length=4096):
    def listed(given):
        entries = [entry if isinstance(entry, dict) else {"uri": entry} for entry in given]
        return [{**entry, "uri": str(entry["uri"])} for entry in entries]

    data = {"sources": listed(sources), "validation": listed(validation), "sequenceLength": length}
    model = model if model and "weights" in model else {"preset": "tiny", **(model or {})}
    return SPECS[objective].model_validate({"model": model, "data": data, "output": str(output)})


def prepare(output, *sources, progress=lambda message: None, **options):
    return prepare_data(spec(output, *sources, **options), progress)


def samples_of(data, output, seed=0, size=4, held_out=4):
    return open_samples(
        data,
        str(output),
        seed=seed,
        global_batch_size=size,
        vocab_size=data.tokenizer.size,
        validation_samples=held_out,
    )


def stored(data, output, source=0):
    """Each sample's conversations, as their tokens and targets."""
    training = samples_of(data, output).training
    samples = training.read([(source, index) for index in range(training.sizes[source])])
    return [[(c.tokens.tolist(), c.is_target.tolist()) for c in sample] for sample in samples]
