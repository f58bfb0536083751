"""The files that a source's URI names."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.files import (
    current_version,
    version_from_info,
    version_from_stat,
)
from outlast_core.data.formats import format_of
from outlast_core.data.prepared import Version

_NOT_DATA = re.compile(
    r"""(readme|licen[sc]e|copying|notice|changelog|citation)(\.(md|txt|rst|cff))?
    | _success | _(common_)?metadata | _(started|committed)_\d+ | thumbs\.db | desktop\.ini
    | dataset_(infos?|dict)\.json | tokenizer(_config)?\.json | special_tokens_map\.json
    | (md5|sha\d+)sums?(\.txt)? | .*\.(crc|md5|sha1|sha256) | .*~""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Listing:
    """Either `texts` or `shards` is empty. Both are sorted."""

    texts: dict[str, Version]
    shards: list[str]
    """Megatron prefixes."""
    skipped: list[str]
    """Files that describe the data, such as a README."""


def list_source(uri: str, output: str, any_name: bool = False) -> Listing:
    """With `any_name`, a folder may hold files whose names tell no format."""
    with storage.reaching(uri):
        kind = _kind(uri)
        if kind == "file":
            return _sort_out(uri, {uri: current_version(uri)}, [])
        if kind is None and _kind(f"{uri}.idx") == "file":
            return Listing({}, [uri], [])
        is_glob = kind is None and glob.has_magic(uri)
        if kind is None and not is_glob:
            raise InputError(f"{uri} does not exist")
        if "::" in uri and not storage.is_local(uri):
            raise InputError(f"{uri}: a chained URI must name one file; unpack the archive")
        files = _search(uri, is_glob, output)
        if is_glob and not files:
            files = _search(f"{uri}.idx", is_glob, output)
    # A pattern such as *.md asks for README.md too.
    takes_all = not is_glob or uri.rstrip("/").endswith("*") or uri.endswith("/")
    skipped = [f for f in files if takes_all and _NOT_DATA.fullmatch(f.rpartition("/")[2])]
    for file in skipped:
        del files[file]
    if not files:
        problem = "matches no data files" if is_glob else "holds no data files"
        raise InputError(f"{uri} {problem} (hidden files and the job's output do not count)")
    unknown = next((file for file in files if not is_glob and not format_of(file)), None)
    if unknown and not any_name:
        raise InputError(
            f"{unknown} is not named as text, JSON lines, Parquet or a token shard; move it away, "
            f"or choose files with a glob such as {storage.join(uri, '**', '*.txt')}, which reads "
            "other extensions as plain text"
        )
    return _sort_out(uri, files, skipped)


def _sort_out(uri: str, files: dict[str, Version], skipped: list[str]) -> Listing:
    texts = {file: version for file, version in files.items() if format_of(file) != "shard"}
    shards = [file for file in files if file not in texts]
    if texts and shards:
        raise InputError(
            f"{uri} has both token shards ({shards[0]}) and text ({next(iter(texts))}); "
            "choose one kind with a glob"
        )
    for file in shards:
        if not file.endswith((".bin", ".idx")):
            raise InputError(f"{file}: a token shard must be a plain .bin and .idx; unpack it")
    return Listing(texts, sorted({file.rpartition(".")[0] for file in shards}), skipped)


def _kind(uri: str) -> str | None:
    fs, path = storage.locate(uri)
    if storage.is_local(uri):
        return "file" if os.path.isfile(path) else "directory" if os.path.isdir(path) else None
    try:
        return str(fs.info(path)["type"])
    except FileNotFoundError:
        return None


def _search(uri: str, is_glob: bool, output: str) -> dict[str, Version]:
    """The files in a folder, or those in or under a glob's matches."""
    fs, path = storage.locate(uri)
    root = re.split(r"[*?\[]", path)[0].rpartition("/")[0] if is_glob else path.rstrip("/")
    own = canonical(output) + "/"
    if canonical(fs.unstrip_protocol(root)).startswith(own):
        # The user keeps the data in the output, but the job's own tokens are still not data.
        own += "tokens/"
    if storage.is_local(uri):
        found = _search_local(glob.glob(path, recursive=True) if is_glob else [path], own)
    else:
        infos = fs.glob(path, detail=True) if is_glob else fs.find(path, detail=True)
        found = _search_remote(fs, infos, root, own)
    return dict(sorted(dict(found).items()))


def canonical(uri: str) -> str:
    fs, path = storage.locate(uri)
    return (
        os.path.realpath(path) if storage.is_local(uri) else fs.unstrip_protocol(path).rstrip("/")
    )


def _search_local(paths: list[str], own: str) -> Iterator[tuple[str, Version]]:
    """Follows links, which fsspec does not."""
    pending, folders = sorted(paths, reverse=True), set()
    while pending:
        path = pending.pop()
        real = os.path.realpath(path)
        if real in folders or f"{real}/".startswith(own):
            continue
        if re.search("[\udc80-\udcff]", path):
            raise InputError(f"the name {path!a} is not UTF-8; rename it")
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            folders.add(real)
            names = sorted(os.listdir(path), reverse=True)
            pending += [os.path.join(path, name) for name in names if not _is_hidden(name)]
        elif stat.S_ISREG(status.st_mode):
            yield os.path.normpath(path), version_from_stat(status)


def _search_remote(
    fs: Any, infos: dict[str, dict[str, Any]], root: str, own: str
) -> Iterator[tuple[str, Version]]:
    # The matches of ** hold every folder, and searching the outermost ones is enough.
    folders = {name.rstrip("/") for name, info in infos.items() if info["type"] == "directory"}
    for folder in folders:
        if folder.rpartition("/")[0] not in folders:
            infos.update(fs.find(folder, detail=True))
    for name, info in infos.items():
        file = fs.unstrip_protocol(name)
        hidden = any(map(_is_hidden, name.removeprefix(root).split("/")))
        if info["type"] == "file" and not (hidden or name.endswith("/") or file.startswith(own)):
            # The listing of a web server has no sizes.
            yield file, current_version(file) if info["size"] is None else version_from_info(info)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "lost+found")
