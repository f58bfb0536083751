import numpy as np
import pytest

from outlast_core import storage
from outlast_core.data import mirror
from outlast_core.data.text_bytes import TextBytes, tokenizer_file
from tests.corpus.jobs import batches, prepare, put


@pytest.fixture
def remote(tmp_path, s3):
    put(tmp_path / "a.txt", "some text for training, and more of it. " * 10)
    output = f"{s3}/out"
    return prepare(
        output, tmp_path / "a.txt", model={"preset": "tiny", "tokenizer": "bytes"}
    ), output


def mirrored(data, output, request):
    copy = mirror.Mirror(data, output)
    request.addfinalizer(copy.remove)
    copy.copying.join()
    return copy.data


def test_a_mirror_gives_the_same_rows_without_the_store(remote, request):
    data, output = remote
    expected = batches(data, output).training(3, range(4))
    local = mirrored(data, output, request)
    storage.remove(output)
    found = batches(local, output).training(3, range(4))
    assert np.array_equal(found.tokens, expected.tokens)
    assert np.array_equal(found.sample_ids, expected.sample_ids)


def test_a_changed_shard_is_not_mirrored(remote, request):
    data, output = remote
    uri, version = data.sources[0].shards[0].files(output)[0]
    storage.write(uri, bytes(version.size))
    assert mirrored(data, output, request) == data


def test_a_large_corpus_is_not_mirrored(remote, request, monkeypatch):
    monkeypatch.setattr(mirror, "LARGEST_MIRROR_BYTES", 100)
    assert mirrored(*remote, request) == remote[0]


def test_validation_counts_bytes_without_the_store(tmp_path, s3, request):
    put(text := tmp_path / "a.txt", "some text for training, and more of it. " * 10)
    output, model = f"{s3}/out", {"preset": "tiny", "tokenizer": "bytes"}
    data = prepare(output, text, validation=[text], model=model)
    local = mirrored(data, output, request)
    storage.remove(output)
    rows = batches(local, output).validation(range(1))
    assert TextBytes.read(tokenizer_file(local, output)).of_targets(rows).sum() in (7, 8)
    assert "tokenizerCopy" in local.model_dump().keys() - data.model_dump().keys()
