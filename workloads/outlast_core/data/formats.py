"""What a file's name says about its content."""

from pathlib import PurePosixPath
from typing import Literal
from urllib.parse import urlsplit

Format = Literal["text", "json", "parquet", "shard"]
Compression = Literal["gzip", "zstd", "bz2", "xz"]

_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".bin": "shard",
    ".idx": "shard",
}
_COMPRESSIONS: dict[str, Compression] = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
}


def compression_of(uri: str) -> Compression | None:
    return _COMPRESSIONS.get(_name(uri).suffix)


def format_of(uri: str) -> Format | None:
    return _FORMATS.get(_extension(uri))


def is_csv(uri: str) -> bool:
    """Only conversations are read from CSV. As documents, such a file is plain text."""
    return _extension(uri) in (".csv", ".tsv")


def is_tsv(uri: str) -> bool:
    return _extension(uri) == ".tsv"


def _extension(uri: str) -> str:
    name = _name(uri)
    return (name.with_suffix("") if name.suffix in _COMPRESSIONS else name).suffix


def _name(uri: str) -> PurePosixPath:
    # In a chain such as zip://a.jsonl::s3://bucket/b.zip, the first path is the file's own.
    path = next((link for link in uri.split("::") if "://" in link), uri)
    if path.startswith(("http://", "https://")):
        path = urlsplit(path).path
    return PurePosixPath(path.rpartition("/")[2].lower())
