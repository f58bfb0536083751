"""The files that a stage reads."""

from dataclasses import dataclass, field, replace
from typing import Self

from outlast_api.errors import InputError
from outlast_core.data import files
from outlast_core.data.formats import format_of
from outlast_core.data.listing import list_source
from outlast_core.data.prepared import Version
from outlast_corpus.stages.claim import check_apart, check_finished
from outlast_corpus.stages.settings import Kind


@dataclass(frozen=True)
class Input:
    name: str
    folder: str = ""
    """Where its documents go, within the output."""
    text_field: str = "text"
    kind: Kind = "auto"
    files: dict[str, Version] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(version.size for version in self.files.values())

    def found_at(self, uri: str, output: str, blamed: str) -> Self:
        return replace(self, files=list_documents(uri, output, blamed))

    def identity(self) -> object:
        return [self.folder, self.text_field, self.kind, versions(self.files)]


def list_documents(uri: str, output: str, blamed: str) -> dict[str, Version]:
    check_apart(output, [uri])
    with files.first_reading(blamed):
        if not format_of(uri) and "::" not in uri and not uri.startswith("http"):
            check_finished(uri)
        listing = list_source(uri, output)
        if listing.shards:
            raise InputError(f"{uri} holds token shards, not documents")
    return listing.texts


def versions(listed: dict[str, Version]) -> object:
    return [(uri, version.size, version.stamp) for uri, version in listed.items()]


def check_unchanged(uri: str, version: Version) -> None:
    if files.current_version(uri) != version:
        raise InputError(f"{uri} changed while it was read; run again once it is complete")
