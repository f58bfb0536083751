import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs

from outlast_core import storage


def test_of_many_who_create_one_file_exactly_one_wins(store):
    uri = f"{store}/entry"
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: storage.create(uri, b"%d" % n), range(8)))
    assert won.count(True) == 1
    assert storage.read(uri) == b"%d" % won.index(True)
    assert storage.names(store) == ["entry"]


@pytest.mark.parametrize("size", [10, 40 * 2**20])
def test_an_error_halfway_through_a_write_publishes_nothing(store, size):
    def write_and_fail():
        with storage.writing(f"{store}/shard") as file:
            file.write(bytes(size))
            raise KeyError

    with pytest.raises(KeyError):
        write_and_fail()
    gc.collect()
    assert storage.names(store) == []
    if store.startswith("s3://"):
        bucket = store.split("/")[2]
        assert not s3fs.S3FileSystem().list_multipart_uploads(bucket)


def test_a_file_of_several_parts_arrives_whole(store, tmp_path):
    content = bytes(range(251)) * 200_000
    (tmp_path / "piece").write_bytes(content)
    storage.upload(tmp_path / "piece", f"{store}/piece")
    assert storage.read(f"{store}/piece") == content
    assert storage.read(f"{store}/piece", 2**25 - 3, 2**25 + 3) == content[2**25 - 3 : 2**25 + 3]


def test_a_long_lived_client_sees_what_another_writes_at_once(s3):
    other = s3fs.S3FileSystem(skip_instance_cache=True)
    other.pipe(f"{s3}/log/first", b"old")
    assert storage.names(f"{s3}/log") == ["first"]
    other.pipe({f"{s3}/log/{number:04}": b"" for number in range(1100)})
    other.pipe(f"{s3}/log/first", b"longer")
    assert len(storage.names(f"{s3}/log")) == 1101
    assert storage.read(f"{s3}/log/first") == b"longer"


def test_remove_takes_a_folder_and_not_its_namesakes(store):
    for name in "step-1/a", "step-1/b", "step-10/a":
        storage.write(f"{store}/{name}", b"x")
    storage.remove(f"{store}/step-1")
    storage.remove(f"{store}/absent")
    assert storage.names(store) == ["step-10"]


def test_a_name_with_glob_characters_is_only_a_name(store):
    for name in "run[1]/a", "run1/a":
        storage.write(f"{store}/{name}", name.encode())
    assert storage.read(f"{store}/run[1]/a") == b"run[1]/a"
    storage.remove(f"{store}/run[1]")
    assert storage.names(store) == ["run1"]
