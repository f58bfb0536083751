import os

import pytest

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.listing import list_source

CLUTTER = ["README.md", "_SUCCESS", ".DS_Store", ".git/x.txt", "dataset_info.json", "a.txt.crc"]


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3")


def listed(root, names, uri, output="out"):
    for name in names:
        storage.write(f"{root}/{name}", b"text")
    listing = list_source(f"{root}/{uri}", f"{root}/{output}")
    return [file.removeprefix(f"{root}/") for file in [*listing.texts, *listing.shards]]


def test_a_folder_is_searched_in_order_without_its_clutter(root):
    data = ["d/A.TXT", "d/_b.txt", "d/deep/er/c.jsonl.zst", "d/license_plates.parquet"]
    names = data[::-1] + [f"d/{name}" for name in CLUTTER] + ["d2/other.txt"]
    assert listed(root, names, "d") == data
    for uri in "d/", "d/*", "d/**", "d/**/*":
        assert listed(root, [], uri) == data


def test_a_glob_takes_any_extension_and_what_it_asks_for(root):
    names = ["__init__.py", "license.py", "sub/b.py", ".hidden/c.py", "README.md"]
    assert listed(root, names, "*.py") == ["__init__.py", "license.py"]
    assert listed(root, [], "**/*.py") == ["__init__.py", "license.py", "sub/b.py"]
    assert listed(root, [], "*.md") == ["README.md"]
    assert listed(root, [], ".hidden/*.py") == [".hidden/c.py"]


def test_a_name_that_looks_like_a_glob_is_first_a_name(root):
    assert listed(root, ["a[1].txt", "a1.txt"], "a[1].txt") == ["a[1].txt"]
    assert listed(root, ["b[1]/c.txt", "b1/d.txt"], "b[1]") == ["b[1]/c.txt"]


def test_the_output_is_not_data(root):
    names = ["d/a.txt", "d/out/tokens/x.bin", "d/out/job.json", "d/out2/b.txt"]
    for uri in "d", "d/**/*":
        assert listed(root, names, uri, output="d/out") == ["d/a.txt", "d/out2/b.txt"]
    with pytest.raises(InputError, match="matches no data files"):
        listed(root, [], "d/**/*.json", output="d/out")
    assert listed(root, [], "d/out2", output="d") == ["d/out2/b.txt"]


def test_a_shard_has_many_names(root):
    names = ["s/web.v1_text.bin", "s/web.v1_text.idx"]
    for uri in "s", "s/web.v1_text", *names, "s/*.bin", "s/*.idx", "s/web*", "s/*_text":
        assert listed(root, names, uri) == ["s/web.v1_text"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    storage.write(f"{tmp_path}/blobs/1.txt", b"text")
    (tmp_path / "d").mkdir()
    os.symlink("../blobs/1.txt", tmp_path / "d" / "a.txt")
    os.symlink("../blobs", tmp_path / "d" / "more")
    os.symlink(".", tmp_path / "d" / "self")
    assert listed(str(tmp_path), [], "d") == ["d/a.txt", "d/more/1.txt"]
