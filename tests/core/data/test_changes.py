import os

import pytest

from outlast_api.errors import InputError
from outlast_core.data.changes import check_unchanged
from outlast_corpus import user_shards
from tests.corpus.jobs import prepare, put, put_shard


@pytest.fixture
def check(tmp_path):
    put(tmp_path / "text" / "a.txt", "some text for training")
    put(tmp_path / "held-out.txt", "some text for validation")
    put_shard(tmp_path / "shard", [[[1] * 20]])
    data = prepare(
        tmp_path / "out",
        tmp_path / "text",
        tmp_path / "shard",
        validation=[tmp_path / "held-out.txt"],
        model={"preset": "tiny", "tokenizer": "bytes"},
    )
    return lambda: check_unchanged(data, str(tmp_path / "out"))


def test_touching_deleting_or_adding_text_stops_nothing(tmp_path, check):
    for path in tmp_path.rglob("*"):
        os.utime(path, (1, 1))
    (tmp_path / "held-out.txt").unlink()
    put(tmp_path / "text" / "b.txt", "came later")
    assert check() is None


@pytest.mark.parametrize("added", [b"", b"more"], ids=["same size", "longer"])
@pytest.mark.parametrize(
    "pattern", ["text/a.txt", "held-out.txt", "shard.bin", "shard.idx", "out/tokens/*.bin"]
)
def test_a_changed_file_is_named(tmp_path, check, pattern, added):
    path = next(tmp_path.glob(pattern))
    path.write_bytes(b"X" + path.read_bytes()[1:] + added)
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match=rf"^spec\.data\.\w+\[\d\]\.uri: {path} has changed"):
        check()


@pytest.mark.parametrize("pattern", ["shard.bin", "shard.idx", "out/tokens/*.bin"])
def test_a_vanished_shard_is_named(tmp_path, check, pattern):
    path = next(tmp_path.glob(pattern))
    path.unlink()
    with pytest.raises(InputError, match=f"{path} is gone"):
        check()


def test_a_shard_too_large_to_hash_must_keep_its_stamp(tmp_path, monkeypatch, request):
    monkeypatch.setattr(user_shards, "SCAN_BYTES", 0)
    check = request.getfixturevalue("check")
    check()
    os.utime(tmp_path / "shard.bin", (1, 1))
    with pytest.raises(InputError, match=r"shard\.bin has changed .* modification time"):
        check()
