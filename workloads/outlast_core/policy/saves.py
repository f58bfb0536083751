"""A snapshot's way to a committed checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass

from outlast_api.report import Trouble
from outlast_core.output.log import CheckpointId
from outlast_core.policy.actions import Announce, Outbox, Share, Upload
from outlast_core.policy.snapshots import Snapshot

# However short maxInterval is, a save that takes less than this is not worth a condition.
_NEVER_SLOW_SECONDS = 2.0


@dataclass
class Save:
    snapshot: Snapshot
    owing: dict[int, str]
    """The shares that are not stored yet, and who stores each."""
    begun_at: float
    cost: float = 0.0
    troubled: bool = False


class Saves:
    def __init__(self, stored: Iterable[CheckpointId], outbox: Outbox) -> None:
        self.stored = sorted(stored)
        self.damaged: set[CheckpointId] = set()
        self.uploading: Save | None = None
        self.committing: dict[CheckpointId, Save] = {}
        self.taken_at: float | None = None
        """When the state in the newest checkpoint was current."""
        self.behind: Trouble | None = None
        self.last_size: int | None = None
        self.last_seconds: float | None = None
        """From the start of the last checkpoint's upload to its commit."""
        self._outbox = outbox

    @property
    def newest(self) -> CheckpointId | None:
        return max(set(self.stored) - self.damaged, default=None)

    @property
    def under_way(self) -> list[Save]:
        return [*self.committing.values(), *filter(None, [self.uploading])]

    def covers(self, snapshot: CheckpointId) -> bool:
        """Whether the store has this one or a later one, or lacks only its commit."""
        return any(snapshot <= other for other in (*self.stored, *self.committing))

    def needs_any(self, nodes: set[str]) -> bool:
        return self.uploading is not None and not nodes.isdisjoint(self.uploading.owing.values())

    def begin(self, snapshot: Snapshot, sources: tuple[str, ...], now: float) -> Upload:
        """An upload that is still under way gives way to this one."""
        self.uploading = Save(snapshot, dict(enumerate(sources)), now)
        return Upload(snapshot.id, sources)

    def uploaded(self, share: Share, cost: float) -> Save | None:
        """Returns the save once it is ready for its commit."""
        save = self.uploading
        if save is None or save.snapshot.id != share.snapshot:
            return None
        save.owing.pop(share.place, None)
        save.cost = max(save.cost, cost)
        if save.owing:
            return None
        self.uploading, self.committing[share.snapshot] = None, save
        self.taken_at = save.snapshot.taken_at
        return save

    def committed(
        self, checkpoint: CheckpointId, stored: Iterable[CheckpointId], now: float
    ) -> None:
        self.stored, save = sorted(stored), self.committing.pop(checkpoint)
        self.last_size = sum(file.size for file in save.snapshot.manifest.files)
        self.last_seconds = now - save.begun_at
        if not save.troubled and self.behind:
            self.behind = None
            self._outbox.add(Announce("SavesCaughtUp", f"step {checkpoint.step} is stored"))

    def delayed(self, why: str) -> None:
        if self.under_way:
            self._fall_behind("StoreUnavailable", f"{why}; trying again")

    def check_pace(self, now: float, max_interval: float) -> None:
        limit = max(max_interval, _NEVER_SLOW_SECONDS)
        if any(not save.troubled and now - save.begun_at > limit for save in self.under_way):
            self._fall_behind("UploadsSlow", "a checkpoint takes longer than maxInterval to store")

    def _fall_behind(self, reason: str, message: str) -> None:
        for save in self.under_way:
            save.troubled = True
        if not self.behind or self.behind.reason != reason:
            self.behind = Trouble(reason=reason, message=message)
            self._outbox.warn(reason, message)
