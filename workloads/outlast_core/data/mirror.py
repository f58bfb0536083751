"""A node's own copy of a small corpus, with which an attempt can start while its store is down."""

import contextlib
import shutil
import tempfile
import threading
import time
from pathlib import Path

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.changes import check_version
from outlast_core.data.files import blocks, current_version
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, Version
from outlast_core.data.text_bytes import tokenizer_file

LARGEST_MIRROR_BYTES = 2**30
_SHARE_OF_FREE_DISK = 0.25
_RETRY_SECONDS = 15.0


class Mirror:
    """`data` names the copies once they are whole, and until then the originals."""

    def __init__(self, data: PreparedData, output: str) -> None:
        self.data = data
        self._folder = Path(tempfile.mkdtemp(prefix="data"))
        self.copying = threading.Thread(target=self._fill, args=(output,), daemon=True)
        self.copying.start()

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _fill(self, output: str) -> None:
        # The ranks then read the originals, and report what is wrong with them.
        with contextlib.suppress(OSError, InputError):
            while self._folder.exists():
                with contextlib.suppress(storage.StoreUnavailableError):
                    self.data = _with_tokenizer(self.data, output, self._folder)
                    self.data = _mirrored(self.data, output, self._folder)
                    return
                time.sleep(_RETRY_SECONDS)


def _with_tokenizer(data: PreparedData, output: str, folder: Path) -> PreparedData:
    """Validation reads it, to count bytes."""
    uri, copy = tokenizer_file(data, output), folder / "tokenizer.json"
    if not uri or storage.is_local(uri):
        return data
    copy.write_bytes(storage.read(uri))
    return data.model_copy(update={"tokenizer_copy": str(copy)})


def _mirrored(data: PreparedData, output: str, folder: Path) -> PreparedData:
    shards = [shard for source in (*data.sources, *data.validation) for shard in source.shards]
    remote = {shard for shard in shards if not storage.is_local(shard.files(output)[0][0])}
    room = min(LARGEST_MIRROR_BYTES, _SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free)
    if sum(shard.bin.size + shard.idx.size for shard in remote) > room:
        return data
    copies = {shard: _copy(shard, output, folder / str(n)) for n, shard in enumerate(remote)}

    def moved(sources: list[PreparedSource]) -> list[PreparedSource]:
        return [
            source.model_copy(update={"shards": [copies.get(s, s) for s in source.shards]})
            for source in sources
        ]

    return data.model_copy(
        update={"sources": moved(data.sources), "validation": moved(data.validation)}
    )


def _copy(shard: Shard, output: str, prefix: Path) -> Shard:
    versions: list[Version] = []
    for (uri, recorded), suffix in zip(shard.files(output), (".bin", ".idx"), strict=True):
        with prefix.with_suffix(suffix).open("wb") as copy:
            copy.writelines(blocks(uri))
        check_version(uri, recorded, current_version(uri))
        versions.append(current_version(copy.name))
    return shard.model_copy(update={"prefix": str(prefix), "bin": versions[0], "idx": versions[1]})
