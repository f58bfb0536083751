"""The snapshot files that a node holds in shared memory: its own ranks', and copies of others'.

Files are used again and again, since fresh pages cost more than the copy into them.
"""

import contextlib
import itertools
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from outlast_core import machine
from outlast_core.output.history import Segment
from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest
from outlast_core.policy.actions import Share
from outlast_runtime import messages

# One slot holds the newest snapshot while the next is written. An upload may pin a third.
_SLOTS = 2
_MEMORY_MARGIN = 0.9


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.workers = 1
        self.scratch = folder / "scratch"
        """For the few small files that ranks leave to later attempts."""
        self._folder = folder
        self._files: dict[tuple[CheckpointId, int], Path] = {}
        self._manifests: dict[CheckpointId, Manifest] = {}
        self._history: dict[Segment, list[str]] = {}
        self._order: messages.Keep | None = None
        self._pins: Counter[Path] = Counter()
        self._lent: dict[int, Path] = {}
        self._slot_bytes = 0

    def sweep(self) -> None:
        for path in *self._folder.glob("slot-*"), *self._folder.glob("copy-*"):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()
        for table in self._files, self._manifests, self._history, self._lent:
            table.clear()
        self._order = None

    def find(self, snapshot: CheckpointId, rank: int) -> Path | None:
        return self._files.get((snapshot, rank))

    def sizes(self, share: Share) -> dict[int, int]:
        """Of the share's files, by rank. Empty once the supervisor has let go of it."""
        manifest = self._manifests.get(share.snapshot)
        files = list(enumerate(manifest.files if manifest else ()))
        return {
            rank: file.size for rank, file in files[share.place * self.workers :][: self.workers]
        }

    def hello(self, machine: str, server: str) -> messages.Hello:
        some = {self._share(key) for key in self._files if key[0] in self._manifests}
        shares = [s for s in some if all(self.find(s.snapshot, rank) for rank in self.sizes(s))]
        return messages.Hello(
            machine=machine,
            server=server,
            shares=shares,
            seals=[messages.Seal(snapshot=s, manifest=m) for s, m in self._manifests.items()],
            history=[messages.Rows(segment=s, start=0, lines=v) for s, v in self._history.items()],
        )

    def keep(self, order: messages.Keep) -> None:
        self._order = order
        known = self._manifests | {seal.snapshot: seal.manifest for seal in order.seals}
        self._manifests = {share.snapshot: known[share.snapshot] for share in order.shares}
        self._history = {
            rows.segment: self._history.get(rows.segment, [])[: rows.start] + rows.lines
            for rows in order.history
        }
        self._files = {key: path for key, path in self._files.items() if self._wanted(key)}

    def put(self, snapshot: CheckpointId, rank: int, path: Path) -> None:
        if self._wanted((snapshot, rank)):
            self._files[snapshot, rank] = path

    def open_attempt(self) -> None:
        """The ranks that slots were lent to are being killed."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lent.clear()
        # In a smaller layout, this node's own slots must grow.
        self._free_extra_files()

    def lend(self, worker: int) -> Path | None:
        """A slot for the worker's next snapshot, unless it has one or must do without."""
        if worker in self._lent:
            return None
        slots = [self._folder / f"slot-{worker}-{number}" for number in range(_SLOTS + 1)]
        free = [slot for slot in slots if slot not in self._taken()]
        spare = slots[-1]
        if free == [spare]:
            needed = any(slot in self._pins for slot in slots)
            if not (needed and self._can_grow(spare)):
                return None
        if free:
            if not self._can_grow(free[0]):
                self._free_extra_files()
            self._lent[worker] = free[0]
        return self._lent.get(worker)

    def returned(self, worker: int, size: int) -> None:
        self._lent.pop(worker, None)
        self._slot_bytes = size

    def blank_copies(self, sizes: list[int]) -> list[Path] | None:
        """Files to copy into, if they leave room for this node's own snapshots."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        taken = self._taken()
        names = (self._folder / f"copy-{number}" for number in itertools.count())
        paths = list(itertools.islice((path for path in names if path not in taken), len(sizes)))
        growth = sum(max(size - _size(path), 0) for path, size in zip(paths, sizes, strict=True))
        if not growth:
            return paths
        own = sum(map(_size, self._folder.glob("slot-*")))
        reserved = max(_SLOTS * self.workers * max(*sizes, self._slot_bytes) - own, 0)
        return paths if self._has_room(growth + reserved) else None

    @contextlib.contextmanager
    def pinned(self, paths: list[Path]) -> Iterator[None]:
        """For a thread that reads or writes them, which cannot be stopped."""
        self._pins += Counter(paths)
        try:
            yield
        finally:
            self._pins -= Counter(paths)

    def _share(self, key: tuple[CheckpointId, int]) -> Share:
        return Share(key[0], key[1] // self.workers)

    def _wanted(self, key: tuple[CheckpointId, int]) -> bool:
        order = self._order
        return not order or key[0] >= order.before or self._share(key) in order.shares

    def _taken(self) -> set[Path]:
        return {*self._files.values(), *self._pins}

    def _can_grow(self, slot: Path) -> bool:
        growth = self._slot_bytes - _size(slot)
        return growth <= 0 or self._has_room(self.workers * growth)

    def _free_extra_files(self) -> None:
        extra = {*self._folder.glob("copy-*"), *self._folder.glob(f"slot-*-{_SLOTS}")}
        for path in extra - self._taken() - {*self._lent.values()}:
            file = path.open("rb")
            path.unlink()
            # The last close frees the pages, which for many gigabytes would stop the heartbeats.
            threading.Thread(target=file.close).start()

    def _has_room(self, size: int) -> bool:
        disk = shutil.disk_usage(self._folder).free if self._folder.exists() else 0
        return size <= min(disk, _MEMORY_MARGIN * machine.free_memory_bytes())


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
