"""Keeps a job's state safe: decides what is snapshotted, copied, stored and let go."""

import math
from collections.abc import Iterable, Sequence

from outlast_core.attempt import KeptSteps, SnapshotPiece
from outlast_core.output.experience import Experience
from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest
from outlast_core.output.writer import manifest_of
from outlast_core.policy import actions as act
from outlast_core.policy.intervals import Intervals
from outlast_core.policy.past import Past
from outlast_core.policy.roster import Roster
from outlast_core.policy.running import Running
from outlast_core.policy.saves import Saves
from outlast_core.policy.silence import LONGEST_SILENCE_SECONDS
from outlast_core.policy.snapshots import Snapshot, Snapshots
from outlast_core.policy.timesheet import Timesheet

_COPY_RETRY_SECONDS = 1.0
_COPY_WARNING_SECONDS = 3600.0


class Keeper:
    def __init__(
        self,
        past: Past,
        roster: Roster,
        intervals: Intervals,
        timesheet: Timesheet,
        outbox: act.Outbox,
    ) -> None:
        self.snapshots = Snapshots(roster)
        self.saves = Saves(past.checkpoints, outbox)
        self.intervals = intervals
        self.kept_steps = KeptSteps()
        self._requested_step: int | None = None
        self._roster, self._timesheet, self._outbox = roster, timesheet, outbox
        self._experience: Experience = past.experience
        self._epoch = past.epoch
        self._adoptable_from: CheckpointId | None = past.first_snapshot_in_force
        self._copy_cost = 0.0
        self._copy_not_before = self._copy_warned_at = -math.inf
        self._told: dict[str, act.Keep] = {}

    @property
    def start(self) -> tuple[CheckpointId | None, tuple[str, ...]]:
        """The newest state, and the nodes to load it from unless it must come from the store."""
        stored, held = self.saves.newest, self.snapshots.newest
        if held and (not stored or held.id >= stored):
            return held.id, self.snapshots.sources(held)
        return stored, ()

    @property
    def unsaved(self) -> bool:
        held = self.snapshots.newest
        return bool(self.saves.committing or (held and not self.saves.covers(held.id)))

    @property
    def _due(self) -> list[Snapshot]:
        """Those that must each be stored, oldest first."""
        due = (s for s in self.snapshots.known.values() if s.due and s.whole)
        return sorted((s for s in due if not self.saves.covers(s.id)), key=lambda s: s.id)

    @property
    def _store_down(self) -> bool:
        return bool(self.saves.behind and self.saves.behind.reason == "StoreUnavailable")

    @property
    def out_of_reach(self) -> Snapshot | None:
        """A snapshot that lacks a share, where the store's checkpoint is older."""
        start, sources = self.start
        newer = [s for s in self.snapshots.known.values() if not start or s.id > start]
        return None if sources else max(newer, key=lambda s: s.id, default=None)

    def save_soon(self, step: int) -> None:
        """Has the next snapshot of this step or a later one stored at once."""
        self._requested_step = max(step, self._requested_step or 0)

    def seal(self, running: Running, pieces: Sequence[SnapshotPiece], now: float) -> None:
        launch, step = running.launch, pieces[0].step
        id = CheckpointId(self._epoch, launch.attempt, step)
        holders = [[node] for node in launch.nodes]
        if requested := self._requested_step is not None and step >= self._requested_step:
            self._requested_step = None
        manifest, due = manifest_of(pieces, launch.layout), requested or step in self.kept_steps
        self.snapshots.known[id] = Snapshot(id, manifest, holders, now, due)
        running.save_asked, running.sealed_step, running.sealed_at = False, step, now
        self.intervals.measured("snapshot", max(piece.cost for piece in pieces))
        self._timesheet.spent_on_saving(self.intervals.snapshot_cost)

    def adopt(self, id: CheckpointId, manifest: Manifest, shares: int, now: float) -> bool:
        """Takes over a snapshot that an earlier head sealed. Returns whether it counts."""
        if self._adoptable_from is None or id < self._adoptable_from:
            return False
        self.snapshots.known.setdefault(
            id, Snapshot(id, manifest, [[] for _ in range(shares)], now, id.step in self.kept_steps)
        )
        return True

    def launched(self, launch: act.Launch, now: float) -> None:
        if lost := self.out_of_reach:
            self._experience.uncovered_failures += 1
            self._outbox.warn("SnapshotLost", f"no node has a part of step {lost.id.step} any more")
        self._adoptable_from = None
        self.intervals.nodes = len(launch.nodes)
        if self.saves.taken_at is None:
            self.saves.taken_at = now

    def copied(self, node: str, share: act.Share, cost: float) -> None:
        if self.snapshots.end_copy(share, node):
            self.snapshots.add_holder(share, node)
            self._copy_cost = max(self._copy_cost, cost)
        if self._copy_cost and not self.snapshots.copying:
            self.intervals.measured("copy", self._copy_cost)
            self._copy_cost = 0.0

    def copy_failed(self, node: str, share: act.Share, why: str, lasting: bool, now: float) -> None:
        if not self.snapshots.end_copy(share, node):
            return
        snapshot = self.snapshots.known[share.snapshot]
        snapshot.failing_since = min(snapshot.failing_since, now)
        # If its source is dying, that shows in this time, and the snapshot before is needed.
        if not lasting and now - snapshot.failing_since <= LONGEST_SILENCE_SECONDS:
            self._copy_not_before = now + _COPY_RETRY_SECONDS
            return
        snapshot.refused.add(share.place)
        if now - self._copy_warned_at >= _COPY_WARNING_SECONDS:
            self._copy_warned_at = now
            self._outbox.warn(
                "SnapshotNotCopied",
                f"{node} cannot copy a snapshot, so a lost node may cost the steps since the last "
                f"checkpoint: {why}",
            )

    def uploaded(self, share: act.Share, cost: float) -> None:
        if save := self.saves.uploaded(share, cost):
            self.intervals.measured("upload", save.cost)
            self._timesheet.spent_on_saving(save.cost)
            snapshot, damaged = save.snapshot, frozenset(self.saves.damaged)
            self._outbox.add(act.CommitCheckpoint(snapshot.id, snapshot.manifest, damaged))

    def discard(self, ids: Iterable[CheckpointId]) -> None:
        unwanted = set(ids)
        self.snapshots.forget(lambda snapshot: snapshot.id in unwanted)
        if self.saves.uploading and self.saves.uploading.snapshot.id in unwanted:
            self.saves.uploading = None

    def discard_all(self) -> None:
        self.discard(self.snapshots.known)
        self.saves.uploading = None

    def nodes_lost(self, nodes: set[str]) -> None:
        self.snapshots.nodes_lost(nodes)
        for node in nodes:
            self._told.pop(node, None)
        if self.saves.needs_any(nodes):
            self.saves.uploading = None

    def needed(self, training: bool) -> set[str]:
        """The nodes that may not go yet."""
        if not (held := self.snapshots.newest) or not self.unsaved:
            return set()
        if not (training or self._store_down):
            # The others may be about to go too, as in a preemption. Handing over to them would
            # start the upload anew, and leave the last few with all of it and little time.
            return {n for each in (held, *self._due) for holders in each.holders for n in holders}
        if self.saves.covers(held.id):
            return set()
        stranded = self.snapshots.stranded
        return {n for s in (held, *self._due) for place in stranded(s) for n in s.holders[place]}

    def tend(self, running: Running | None, attempt: int, now: float) -> None:
        # A recovery gets the network to itself.
        starting = running is not None and running.stepped_at is None
        copies = self.snapshots.protect(starting, self._due) if now >= self._copy_not_before else []
        self._forget_superseded(running)
        upload = self._upload(running, now)
        sealed = (attempt, running.sealed_step + 1) if running else (attempt + 1, 0)
        self._tell_what_to_keep(CheckpointId(self._epoch, *sealed))
        self._outbox.add(*copies, *filter(None, [upload]))
        if running and self._snapshot_is_due(running, now):
            running.save_asked = True
            self._outbox.add(act.AskToSave(attempt, running.launch.nodes[0], stop=False))
        self.saves.check_pace(now, self.intervals.longest)

    def _forget_superseded(self, running: Running | None) -> None:
        floor = max(
            filter(None, [self.snapshots.newest_protected, self.saves.newest]), default=None
        )
        start = running.launch.start if running else None
        loading = start if running and not running.loaded else None

        def superseded(snapshot: Snapshot) -> bool:
            # Until an attempt runs, a missing share may yet come back with its node.
            hopeless = running is not None and not snapshot.whole
            owed = snapshot.due and not self.saves.covers(snapshot.id)
            if owed and hopeless and start and start.step > snapshot.id.step:
                lost = f"step {snapshot.id.step} was lost with its nodes before it could be stored"
                self._outbox.warn("KeptStepLost", lost)
            outdated = bool(floor and snapshot.id < floor) and not owed
            return snapshot.id != loading and (hopeless or outdated)

        self.snapshots.forget(superseded)

    def _checkpoint_wanted_from(self) -> float:
        """The clock runs on through failures, or frequent ones would starve the job of saves."""
        if self.saves.taken_at is None or self.saves.under_way:
            return math.inf
        # A wish waits up to a step to be seen, and the snapshot takes up to one more.
        return self.saves.taken_at + self.intervals.checkpoint - 2 * self._timesheet.usual_step

    def _snapshot_is_due(self, running: Running, now: float) -> bool:
        if running.sealed_at is None or running.save_asked or running.stop_asked:
            return False
        if self._due and not self._store_down:
            # Memory has no room for more copies meanwhile.
            return False
        if self._requested_step is not None:
            return True
        regular = running.sealed_at + self.intervals.snapshot - self._timesheet.usual_step / 2
        return now >= min(regular, self._checkpoint_wanted_from())

    def _upload(self, running: Running | None, now: float) -> act.Upload | None:
        held, uploading = next(iter(self._due), self.snapshots.newest), self.saves.uploading
        if not held or self.saves.covers(held.id) or (uploading and uploading.snapshot is held):
            return None
        stranded = not self.snapshots.copying and self.snapshots.stranded(held)
        # While steps come, so does a fresher snapshot.
        ripe_at = held.taken_at if running and running.stepped_at is not None else now
        if held.due or not running or stranded or ripe_at >= self._checkpoint_wanted_from():
            return self.saves.begin(held, self.snapshots.sources(held), now)
        return None

    def _tell_what_to_keep(self, before: CheckpointId) -> None:
        shares = self.snapshots.by_node()
        manifests = {id: snapshot.manifest for id, snapshot in self.snapshots.known.items()}
        if save := self.saves.uploading:
            manifests[save.snapshot.id] = save.snapshot.manifest
            for place, node in save.owing.items():
                shares[node].add(act.Share(save.snapshot.id, place))
        for node in self._roster.nodes:
            keep = act.Keep(node, frozenset(shares[node]), before, manifests)
            if keep != self._told.get(node):
                self._told[node] = keep
                self._outbox.add(keep)
