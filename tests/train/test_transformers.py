"""The model, its training and its export, against `transformers`."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from outlast_api.errors import InputError
from outlast_api.model_spec import ModelSpec
from outlast_api.training_spec import Optimizer
from outlast_core.data.prepared import TokenizerInfo
from outlast_core.weights.pinning import pin_weights
from outlast_train.inference.loading import load_decoder
from outlast_train.inference.sample import complete
from outlast_train.model import export
from outlast_train.model.decoder import Decoder
from outlast_train.model.export import export_model
from outlast_train.model.hugging_face import llama_name
from outlast_train.model.micro_batch import MicroBatch
from tests.train.jobs import MODEL, Counting, make_job, make_layout, rewritten, run, whole_state

UNUSUAL = MODEL.model_copy(update={"rope_base": 500.0, "norm_epsilon": 1e-4})
WORDS = TokenizerInfo(size=MODEL.vocab_size - 1, begin_id=None, end_id=99)


def load_llama(output):
    model, report = AutoModelForCausalLM.from_pretrained(output / "model", output_loading_info=True)
    assert type(model).__name__ == "LlamaForCausalLM"
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A job, its output with the model exported, and its last checkpoint."""
    output = tmp_path_factory.mktemp("trained")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS.size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(output / "tokenizer")
    job = make_job(UNUSUAL, tokenizer=WORDS, steps=150, global_batch_size=16, learning_rate=1e-2)
    whole = run(output, job, make_layout(micro=16)).last
    checkpoint = rewritten(output, job, make_layout(dp=2, tp=2, stages=(2, 1)), whole)
    export_model(job, str(output), str(checkpoint))
    return job, output, checkpoint


def test_the_exported_model_has_our_logits(trained):
    job, output, checkpoint = trained
    decoder = Decoder(job.model, torch.float32)
    state = whole_state(checkpoint)
    decoder.load_state_dict({name: state[f"weight/{name}"] for name in decoder.state_dict()})
    tokens = torch.from_numpy(Counting().training(999, range(5)).tokens)
    batch = MicroBatch(tokens, tokens, tokens)
    ours = decoder(None, batch, lambda head, hidden, _: hidden @ head.weight.T)
    theirs = load_llama(output)(tokens).logits.flatten(0, 1)
    print(f"worst logit error: {(ours - theirs).abs().max():.1e}")
    assert theirs.abs().max() > 3
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_the_export_has_the_tokenizer_and_its_ids(trained):
    _, output, _ = trained
    assert AutoTokenizer.from_pretrained(output / "model").encode("w4 w7") == [4, 7]
    model = load_llama(output)
    assert (model.config.bos_token_id, model.generation_config.eos_token_id) == (None, 99)


def test_parts_export_bf16_shards_band_by_band(tmp_path, trained, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 5000)
    monkeypatch.setattr(export, "BAND_BYTES", 1)
    job, checkpoint = make_job(UNUSUAL, precision="bf16"), trained[2]
    counts = []
    for part in (2, 1, 0):
        export_model(job, str(tmp_path), str(checkpoint), part, parts=3)
        counts.append(len(list(tmp_path.glob("model/*.safetensors"))))
    assert 0 < counts[0] < counts[1] < counts[2]
    weights = {
        llama_name(key.removeprefix("weight/")): value.bfloat16()
        for key, value in whole_state(checkpoint).items()
        if key.startswith("weight/")
    }
    torch.testing.assert_close(dict(load_llama(tmp_path).state_dict()), weights, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"model needs a tokenizer\.json"):
        complete(str(tmp_path / "model"), "w1", 1, 0, 0)


def test_an_export_to_s3_holds_the_same_weights(trained, s3):
    _, output, checkpoint = trained
    export_model(make_job(UNUSUAL), s3, str(checkpoint))
    remote, local = (load_decoder(pin_weights(f"{r}/model")).state_dict() for r in (s3, output))
    torch.testing.assert_close(remote, local, rtol=0, atol=0)


def test_a_greedy_sample_is_that_of_transformers(trained):
    _, output, _ = trained
    ids = load_llama(output).generate(torch.tensor([[3, 4, 5]]), max_new_tokens=8, do_sample=False)
    expected = "".join(f" w{token}" for token in ids[0, 3:].tolist())
    assert complete(str(output / "model"), "w3 w4 w5", 8, 0, 0) == expected
    assert expected.startswith(" w6 w7 w8")


def test_a_sample_follows_its_seed_and_ends_at_the_end_token(trained):
    folder = str(trained[1] / "model")
    samples = [complete(folder, "w1", 30, 1.0, seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert complete(folder, "w95 w96", 30, 0, 0) == " w97 w98"
    assert complete(folder, "", 3, 0, 0)


def summed_loss(model, batch, masked):
    """With `masked`, each document runs on its own."""
    arrays = (batch.tokens, batch.targets, batch.weights)
    pieces = [arrays]
    if masked:
        pieces = [
            [array[row, segments == segment][None] for array in arrays]
            for row, segments in enumerate(batch.segments)
            for segment in np.unique(segments)
        ]
    total = 0
    for tokens, targets, weights in (map(torch.from_numpy, piece) for piece in pieces):
        losses = functional.cross_entropy(model(tokens).logits.mT, targets, reduction="none")
        total = total + (losses * weights).sum()
    return total


@pytest.mark.parametrize(("masked", "steps"), [(False, 20), (True, 5)], ids=["plain", "masked"])
def test_steps_match_a_plain_loop(tmp_path, masked, steps):
    settings = Optimizer(beta1=0.8, beta2=0.9, epsilon=1e-6, weightDecay=0.3, gradientClip=2.2)
    job, data = make_job(UNUSUAL, masked, steps=steps, optimizer=settings), Counting()
    export_model(job, str(tmp_path), str(rewritten(tmp_path, job, make_layout())))
    model = load_llama(tmp_path)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.3), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.8, 0.9), eps=1e-6)
    errors, results = [], run(tmp_path, job, make_layout()).results
    for result in results:
        batch = data.training(result.step, range(7))
        loss = summed_loss(model, batch, masked) / batch.weights.sum()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 2.2)
        optimizer.step()
        optimizer.zero_grad()
        errors += [result.loss / loss.item() - 1, result.grad_norm / norm.item() - 1]
        assert result.step_tokens == batch.weights.sum()
    held_out = data.validation(range(data.validation_rows))
    validation_loss = summed_loss(model, held_out, masked).item() / held_out.weights.sum()
    errors.append(results[-1].validation_loss / validation_loss - 1)
    print(f"worst relative error against transformers: {np.abs(errors).max():.1e}")
    assert len(results) == steps
    assert np.abs(errors).max() < 1e-4


@pytest.mark.parametrize(
    ("preset", "count"), [("deepseek-llm-7b", 6_910_365_696), ("deepseek-llm-67b", 67_425_001_472)]
)
def test_the_presets_have_the_published_sizes(preset, count):
    with torch.device("meta"):
        decoder = Decoder(ModelSpec(preset=preset).architecture(), torch.bfloat16)
    assert sum(parameter.numel() for parameter in decoder.parameters()) == count
