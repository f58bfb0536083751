"""Which nodes hold which snapshots in memory, and where copies must go."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest
from outlast_core.policy.actions import Copy, Share
from outlast_core.policy.partners import copy_targets
from outlast_core.policy.roster import Roster

_LOADS = 3


@dataclass
class Snapshot:
    id: CheckpointId
    manifest: Manifest
    holders: list[list[str]]
    """For each share."""
    taken_at: float
    due: bool = False
    """It must be stored, and no later one will do in its place."""
    protected: bool = False
    """It has had all the copies that could be made."""
    refused: set[int] = field(default_factory=set)
    """The shares that could not be copied."""
    failing_since: float = math.inf
    failed_loads: int = 0

    @property
    def whole(self) -> bool:
        return all(self.holders)


class Snapshots:
    def __init__(self, roster: Roster) -> None:
        self.known: dict[CheckpointId, Snapshot] = {}
        self.copying: dict[Share, Copy] = {}
        self._roster = roster

    @property
    def newest(self) -> Snapshot | None:
        """Of those that are whole."""
        return max((s for s in self.known.values() if s.whole), key=lambda s: s.id, default=None)

    @property
    def newest_protected(self) -> CheckpointId | None:
        return max((s.id for s in self.known.values() if s.protected and s.whole), default=None)

    def sources(self, snapshot: Snapshot) -> tuple[str, ...]:
        return tuple(max(holders, key=self._roster.stays) for holders in snapshot.holders)

    def stranded(self, snapshot: Snapshot) -> list[int]:
        """The shares that only departing nodes hold."""
        stays = self._roster.stays
        return [i for i, holders in enumerate(snapshot.holders) if not any(map(stays, holders))]

    def add_holder(self, share: Share, node: str) -> None:
        if (known := self.known.get(share.snapshot)) and node not in known.holders[share.place]:
            known.holders[share.place].append(node)

    def end_copy(self, share: Share, target: str) -> bool:
        """Returns whether it was still wanted."""
        wanted = share in self.copying and self.copying[share].target == target
        if wanted:
            del self.copying[share]
        return wanted

    def try_other_holders(self, id: CheckpointId) -> bool:
        """After a load has failed. Returns whether the snapshot is worth another."""
        if not (snapshot := self.known.get(id)):
            return False
        snapshot.failed_loads += 1
        for holders in snapshot.holders:
            holders.reverse()
        return snapshot.failed_loads < _LOADS

    def nodes_lost(self, nodes: set[str]) -> None:
        copies = self.copying.items()
        self.copying = {s: c for s, c in copies if c.source not in nodes and c.target not in nodes}
        for snapshot in self.known.values():
            for holders in snapshot.holders:
                if not nodes.isdisjoint(holders):
                    holders[:] = [node for node in holders if node not in nodes]

    def forget(self, unwanted: Callable[[Snapshot], bool]) -> None:
        self.known = {id: s for id, s in self.known.items() if not unwanted(s)}
        self.copying = {s: c for s, c in self.copying.items() if s.snapshot in self.known}

    def protect(self, only_stranded: bool, due: Iterable[Snapshot] = ()) -> list[Copy]:
        """Orders the copies that those `due` lack, and then the newest, in one round at a time."""
        first = next((each for each in due if not (each.protected or only_stranded)), None)
        if self.copying or not (snapshot := first or self.newest):
            return []
        copies = self._missing_copies(snapshot, 1 if only_stranded else 2)
        self.copying = {copy.share: copy for copy in copies}
        snapshot.protected |= not (copies or only_stranded)
        return copies

    def by_node(self) -> dict[str, set[Share]]:
        """With the copies that are on their way."""
        shares: dict[str, set[Share]] = defaultdict(set)
        for snapshot in self.known.values():
            for place, holders in enumerate(snapshot.holders):
                for node in holders:
                    shares[node].add(Share(snapshot.id, place))
        for copy in self.copying.values():
            shares[copy.target].add(copy.share)
        return shares

    def _missing_copies(self, snapshot: Snapshot, wanted: int) -> list[Copy]:
        roster, holders = self._roster, snapshot.holders
        staying = dict.fromkeys(filter(roster.stays, roster.nodes))
        lacking = [
            place
            for place, nodes in enumerate(holders)
            if place not in snapshot.refused and sum(node in staying for node in nodes) < wanted
        ]
        if not (lacking and staying):
            return []
        places = roster.places(roster.nodes)
        where = {name: (*places[name], node.machine) for name, node in roster.nodes.items()}
        return [
            Copy(Share(snapshot.id, place), holders[place][0], target)
            for place, target in copy_targets(holders, lacking, where, staying)
        ]
