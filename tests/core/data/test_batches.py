import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import stream
from outlast_core.data.changes import check_unchanged
from outlast_core.data.prepared import PreparedData
from outlast_corpus import user_shards
from tests.corpus.jobs import (
    DOCUMENTS,
    END,
    batches,
    byte_tokens,
    json_lines,
    prepare,
    put,
    put_shard,
    with_vocab,
)


def counting_job(folder, **options):
    """Tokens 0 to 96 in three shards, so 12 samples. A document begins at each multiple of 5,
    and with each shard."""
    for name, tokens in ("a", range(30)), ("b", range(30, 35)), ("c", range(35, 97)):
        documents = [list(tokens[at : at + 5]) for at in range(0, len(tokens), 5)]
        put_shard(folder / "data" / name, [[document[:2], document[2:]] for document in documents])
    return prepare(folder / "out", folder / "data", model=with_vocab(100), **options)


def test_a_sample_is_a_window_of_its_source_across_shards(tmp_path):
    data = counting_job(tmp_path)
    assert data.samples == 12
    batch = batches(data, tmp_path / "out", size=12).training(1, range(12))
    assert sorted(batch.sample_ids.tolist()) == [[0, index] for index in range(12)]
    expected = 8 * batch.sample_ids[:, 1:] + np.arange(8)
    assert np.array_equal(batch.tokens, expected)
    assert np.array_equal(batch.targets, expected + 1)
    assert np.array_equal(batch.positions, np.tile(np.arange(8), (12, 1)))
    assert np.array_equal(batch.segments, np.zeros((12, 8)))
    assert np.array_equal(batch.weights, np.ones((12, 8)))
    assert (batch.tokens.dtype, batch.weights.dtype) == (np.int64, np.float32)


def test_masking_follows_the_index_of_shards_that_have_no_end_token(tmp_path):
    data = counting_job(tmp_path, maskBetweenDocuments=True)
    batch = batches(data, tmp_path / "out", size=12).training(1, range(12))
    first = batch.tokens[:, :1]
    assert np.array_equal(batch.segments, batch.tokens // 5 - first // 5)
    assert np.array_equal(batch.positions, np.minimum(batch.tokens % 5, batch.tokens - first))


def test_masking_keeps_the_end_token_with_its_document(tmp_path):
    source = put(tmp_path / "a.jsonl", json_lines(["ab", "c", "defgh"]))
    data = prepare(tmp_path / "out", source, maskBetweenDocuments=True)
    batch = batches(data, tmp_path / "out").training(1, range(1))
    assert batch.tokens.tolist() == [[*b"ab", END, *b"c", END, *b"def"]]
    assert batch.segments.tolist() == [[0, 0, 0, 1, 1, 2, 2, 2]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 0, 1, 2]]


@pytest.mark.parametrize("masked", [False, True])
def test_no_rows_give_empty_arrays(tmp_path, masked):
    reader = batches(counting_job(tmp_path, maskBetweenDocuments=masked), tmp_path / "out")
    assert reader.validation_rows == 0
    for batch in reader.training(3, range(2, 2)), reader.validation(range(0)):
        assert batch.tokens.shape == batch.segments.shape == batch.positions.shape == (0, 8)
        assert batch.sample_ids.shape == (0, 2)


def rows_of(batch):
    return np.hstack([batch.sample_ids, batch.tokens, batch.targets]).tolist()


def test_the_global_batch_is_the_same_over_4_then_2_then_3_replicas(tmp_path):
    data = counting_job(tmp_path)
    unbroken = batches(data, tmp_path / "out", size=7)
    for step, replicas in enumerate([4, 4, 2, 2, 3, 3, 9], 1):
        cuts = [7 * replica // replicas for replica in range(replicas + 1)]
        rows = []
        for replica in range(replicas):
            own = range(cuts[replica], cuts[replica + 1])
            rows += rows_of(batches(data, tmp_path / "out", size=7).training(step, own))
        assert rows == rows_of(unbroken.training(step, range(7)))


@pytest.mark.parametrize("resumed_at", [4, 5], ids=["on an epoch's edge", "inside epoch 2"])
def test_a_resumed_run_has_the_order_of_the_unbroken_one(tmp_path, resumed_at):
    data = counting_job(tmp_path)
    unbroken = batches(data, tmp_path / "out")
    steps = [rows_of(unbroken.training(step, range(4))) for step in range(1, 10)]
    assert steps[:3] != steps[3:6] != steps[6:]
    resumed = batches(PreparedData.model_validate_json(data.model_dump_json()), tmp_path / "out")
    rest = [rows_of(resumed.training(step, range(4))) for step in range(resumed_at, 10)]
    assert rest == steps[resumed_at - 1 :]


def test_weights_set_the_mix_and_validation_is_fixed(tmp_path):
    a, b = put(tmp_path / "a.txt", "a" * 24), put(tmp_path / "b.txt", "b" * 800)
    sources = {"uri": a, "weight": 0.75}, {"uri": b, "weight": 0.25}
    data = prepare(tmp_path / "out", *sources, validation=[b, a])
    reader = batches(data, tmp_path / "out", size=8, held_out=500)
    assert sorted(reader.training(10**6, range(8)).tokens[:, 0]) == [*b"aaaaaabb"]
    assert reader.validation_rows == 103
    held_out = reader.validation(range(103))
    assert sorted(held_out.tokens[:, 0]) == [*b"a" * 3, *b"b" * 100]
    other_seed = batches(data, tmp_path / "out", seed=1, held_out=500)
    assert rows_of(other_seed.validation(range(50, 103))) == rows_of(held_out)[50:]


def test_an_output_can_be_moved_and_its_text_deleted(tmp_path):
    source = put(tmp_path / "a.jsonl", json_lines(DOCUMENTS))
    data = prepare(tmp_path / "out", source)
    shutil.copytree(tmp_path / "out", tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "out")
    source.unlink()
    check_unchanged(data, str(tmp_path / "moved"))
    batch = batches(data, tmp_path / "moved").training(1, range(1))
    start = 8 * batch.sample_ids[0, 1]
    assert batch.tokens[0].tolist() == byte_tokens(DOCUMENTS)[start : start + 8]


def test_an_id_that_sampling_missed_is_caught_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(user_shards, "SCAN_BYTES", 0)
    monkeypatch.setattr(user_shards, "_SAMPLE_TOKENS", 2)
    prefix = put_shard(tmp_path / "a", [[[1] * 10 + [100] + [1] * 86]])
    data = prepare(tmp_path / "out", prefix, model=with_vocab(100))
    with pytest.raises(InputError, match=r"sources\[0\].uri: .*a.bin: token 10 has the id 100"):
        batches(data, tmp_path / "out", size=12, vocab=100).training(1, range(12))


@pytest.mark.parametrize("content", [b"\1\0" * 30, b"\1\0", None], ids=["edited", "cut", "gone"])
def test_a_shard_that_changes_while_training_stops_it(tmp_path, content):
    reader = batches(counting_job(tmp_path), tmp_path / "out", size=12)
    shard = tmp_path / "data" / "a.bin"
    before = rows_of(reader.training(1, range(12)))
    os.utime(shard, (1, 1))
    assert rows_of(reader.training(1, range(12))) == before
    shard.write_bytes(content) if content else shard.unlink()
    with pytest.raises(InputError, match=r"a\.bin (has changed|is gone)"):
        reader.training(2, range(12))


def test_no_file_stays_open(tmp_path):
    reader = batches(counting_job(tmp_path, maskBetweenDocuments=True), tmp_path / "out", size=12)
    before = set(os.listdir("/dev/fd"))
    reader.training(1, range(12))
    assert set(os.listdir("/dev/fd")) <= before


class FakeClock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize("outage", [120, 3600])
def test_a_store_that_is_down_is_tried_for_some_minutes(tmp_path, monkeypatch, outage):
    reader = batches(counting_job(tmp_path), tmp_path / "out")
    expected = rows_of(reader.training(1, range(4)))
    clock, pread, tries = FakeClock(), os.pread, []

    def flaky(*arguments):
        tries.append(clock.now)
        if clock.now < outage:
            raise OSError("Stale file handle")
        return pread(*arguments)

    monkeypatch.setattr(stream, "time", clock)
    monkeypatch.setattr(os, "pread", flaky)
    if outage < stream.PATIENCE_SECONDS:
        assert rows_of(reader.training(1, range(4))) == expected
    else:
        with pytest.raises(storage.StoreUnavailableError, match="Stale file handle"):
            reader.training(1, range(4))
        assert 240 < clock.now <= 300
    assert len(tries) < 30


def test_the_engine_and_the_planner_load_no_heavy_library():
    code = """
import sys
import outlast_core.data.batches
from outlast_api.model_spec import ModelSpec
from outlast_core.data.tokenizer import tokenizer_size
assert tokenizer_size(ModelSpec(preset="tiny")) == 257
assert tokenizer_size(ModelSpec(preset="tiny", tokenizer="bytes")) == 257
print(*{"s3fs", "pyarrow", "tokenizers", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
