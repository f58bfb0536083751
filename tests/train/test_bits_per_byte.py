"""Validation's bits per byte, against plain PyTorch and the texts themselves."""

import math

import pytest
import torch

from outlast_core.data.batches import open_batches
from tests.corpus.jobs import prepare, put, put_shard
from tests.train.jobs import MODEL, ONE_PROCESS, make_job, make_layout, run, train_rank
from tests.train.test_details import plain_decoder, row_loss

BYTES = MODEL.model_copy(update={"vocab_size": 257})
END = 256


def on_stored_data(attempt, host, output, device):
    return train_rank(attempt.model_copy(update={"output": output}), host, None, device)


def validated(folder, data, layout):
    job = make_job(BYTES, steps=1, validation_samples=100).model_copy(update={"data": data})
    return run(folder, job, layout, batches=str(folder / "out"), rank=on_stored_data)


@pytest.mark.parametrize(
    "layout", [ONE_PROCESS, make_layout(dp=2, stages=(2, 1)), make_layout(tp=2)], ids=str
)
def test_each_source_gets_its_own_in_any_layout(tmp_path, layout):
    text, shard = tmp_path / "a.txt", tmp_path / "ready"
    put(text, "模型 and more text, " * 4)
    put_shard(shard, [[[*b"ab", END]]] * 9)
    options = {"model": {"preset": "tiny", "tokenizer": "bytes"}, "length": 13}
    held_out = [{"uri": str(text), "name": "zh"}, f"{shard}.bin"]
    data = prepare(tmp_path / "out", text, validation=held_out, **options)
    done = validated(tmp_path, data, layout)

    sizes = {"global_batch_size": 7, "vocab_size": 257, "validation_samples": 100}
    batches = open_batches(data, str(tmp_path / "out"), seed=0, **sizes)
    rows, decoder = batches.validation(range(8)), plain_decoder(BYTES, done.last)
    assert batches.validation_rows == 8
    bits, size = [0.0, 0.0], [0, 0]
    for row, (source, _) in enumerate(rows.sample_ids):
        with torch.no_grad():
            nats = row_loss(decoder, rows.tokens[row], rows.targets[row], rows.weights[row])
        bits[source] += float(nats) / math.log(2)
        size[source] += int((rows.targets[row] != END).sum())
    assert size[1] < 2 * 13
    [result] = done.results
    expected = {"zh": bits[0] / size[0], "validation[1]": bits[1] / size[1]}
    assert result.validation_bits_per_byte_by_source == pytest.approx(expected, rel=1e-5)
    assert result.validation_bits_per_byte == pytest.approx(sum(bits) / sum(size), rel=1e-5)


def test_shards_without_a_tokenizer_have_a_loss_and_no_bits(tmp_path):
    put_shard(tmp_path / "ready", [[list(range(100))]])
    shard, model = tmp_path / "ready.bin", {"preset": "deepseek-llm-7b"}
    data = prepare(tmp_path / "out", shard, validation=[shard], model=model)
    [result] = validated(tmp_path, data, ONE_PROCESS).results
    assert result.validation_loss > 0
    assert result.validation_bits_per_byte is result.validation_bits_per_byte_by_source is None
