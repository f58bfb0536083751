"""Which node gets the copy of a share: one that is unlikely to be lost with its holder.

A node's memory is sized for its own share and one copy, so an even load comes before distance.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from outlast_core.policy.topology import Location, closeness, grouped

_ROOM = 2


def partner(place: int, nodes: int) -> int:
    """Pairs, half the row apart, so that no run of up to half the row holds both.

    Fewer pairs of losses defeat pairs than a ring. With an odd number, three form a ring.
    """
    half = nodes // 2
    if nodes % 2 and place in (half, nodes - 1):
        return nodes - 1 if place == half else 0
    return place + half if place < half else place - half


class _Hosts:
    """Nodes by their load. Each list keeps domains together, so whatever is farthest from a
    location is at one of its ends."""

    def __init__(self, names: list[str], where: Mapping[str, Location], load: Counter[str]) -> None:
        self._where, self._load = where, load
        self._order = {name: number for number, name in enumerate(grouped(names, where))}
        self._by_load: dict[int, list[str]] = defaultdict(list)
        for name in self._order:
            self._by_load[load[name]].append(name)

    def best(self, holders: Sequence[str], away_from: str | None) -> str | None:
        def drawbacks(name: str) -> tuple[bool, int, int, int]:
            place, load = self._where[name], self._load[name]
            near = closeness(place, self._where[away_from]) if away_from else 0
            return near == len(place), max(load + 1, _ROOM), near, load

        reach = len(holders) + 1
        ends = (n for names in self._by_load.values() for n in (*names[:reach], *names[-reach:]))
        return min((name for name in ends if name not in holders), key=drawbacks, default=None)

    def burden(self, name: str) -> None:
        load, key = self._load[name], self._order.__getitem__
        del self._by_load[load][bisect_left(self._by_load[load], key(name), key=key)]
        insort(self._by_load[load + 1], name, key=key)
        self._load[name] += 1


def copy_targets(
    holders: Sequence[Sequence[str]],
    lacking: Collection[int],
    where: Mapping[str, Location],
    staying: Collection[str],
) -> Iterator[tuple[int, str]]:
    """A node for each share in `lacking` that can have one. Locations end with the machine."""
    load = Counter(node for nodes in holders for node in nodes)
    partners = _partners(holders, where)
    keeper = {place: next((n for n in holders[place] if n in staying), None) for place in lacking}
    spares = _Hosts([name for name in staying if not load[name]], where, load)

    def near(place: int, name: str) -> int:
        return closeness(where[name], where[holder]) if (holder := keeper[place]) else 0

    unmatched = []
    # The pairs that are too close have the first claim on the spares.
    for place in sorted(lacking, key=lambda place: -near(place, partners[place])):
        target, spare = partners[place], spares.best(holders[place], keeper[place])
        fit = target in staying and load[target] < _ROOM
        if spare and load[spare] < _ROOM and near(place, spare) < near(place, target):
            spares.burden(spare)
            yield place, spare
        elif fit and near(place, target) < len(where[target]):
            load[target] += 1
            yield place, target
        else:
            unmatched.append(place)
    if unmatched:
        hosts = _Hosts(list(staying), where, load)
        for place in unmatched:
            if host := hosts.best(holders[place], keeper[place]):
                hosts.burden(host)
                yield place, host


def _partners(holders: Sequence[Sequence[str]], where: Mapping[str, Location]) -> dict[int, str]:
    row = grouped(range(len(holders)), {i: where[nodes[0]] for i, nodes in enumerate(holders)})
    return {place: holders[row[partner(i, len(row))]][0] for i, place in enumerate(row)}
