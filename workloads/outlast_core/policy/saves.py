"""A snapshot's way to a committed checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass

from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest
from outlast_core.policy.actions import CommitCheckpoint, Upload


@dataclass
class _Uploading:
    checkpoint: CheckpointId
    manifest: Manifest
    owing: set[str]
    taken_at: float


class Saves:
    def __init__(self, stored: Iterable[CheckpointId]) -> None:
        self.stored = sorted(stored)
        self.store_down = False
        self.taken_at: float | None = None
        """When the state in the newest checkpoint was current."""
        self._damaged: set[CheckpointId] = set()
        self._uploading: _Uploading | None = None
        self._committing: set[CheckpointId] = set()

    @property
    def newest(self) -> CheckpointId | None:
        """The checkpoint to start from."""
        return max(set(self.stored) - self._damaged, default=None)

    @property
    def busy(self) -> bool:
        return bool(self._uploading or self._committing)

    def is_due(self, at: float, interval: float) -> bool:
        """The clock runs on through failures, or frequent ones would starve the job of saves."""
        return not self.busy and self.taken_at is not None and at - self.taken_at >= interval

    def needs(self, node: str) -> bool:
        return self._uploading is not None and node in self._uploading.owing

    def begin(
        self, checkpoint: CheckpointId, manifest: Manifest, nodes: tuple[str, ...], now: float
    ) -> Upload:
        """An upload that is still under way gives way to this one."""
        self._uploading = _Uploading(checkpoint, manifest, set(nodes), now)
        return Upload(checkpoint, nodes)

    def uploaded(self, checkpoint: CheckpointId, node: str) -> CommitCheckpoint | None:
        save = self._uploading
        if save is None or save.checkpoint != checkpoint:
            return None
        save.owing.discard(node)
        if save.owing:
            return None
        self._uploading = None
        self._committing.add(checkpoint)
        self.taken_at = save.taken_at
        return CommitCheckpoint(checkpoint, save.manifest, frozenset(self._damaged))

    def committed(self, checkpoint: CheckpointId, stored: Iterable[CheckpointId]) -> None:
        self._committing.discard(checkpoint)
        self.stored = sorted(stored)

    def node_lost(self, node: str) -> None:
        if self.needs(node):
            self._uploading = None

    def mark_damaged(self, checkpoint: CheckpointId) -> None:
        self._damaged.add(checkpoint)
