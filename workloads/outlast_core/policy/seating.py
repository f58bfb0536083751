"""Which node gets which ranks.

Tensor parallel peers share a node. Next in traffic come a stage's replicas, which exchange all
its weights and gradients in each step. They hold consecutive ranks, so a stage is a run of seats,
and is kept in as few zones and racks as it can be. Stages pass on only activations.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from outlast_core.policy.topology import Location, domains, grouped


def seat(names: Sequence[str], before: Sequence[str], size: int) -> tuple[str, ...]:
    """Picks `size` nodes, in an order that leaves as much of the state as it can where it is."""
    present, seated = set(names), set(before)
    newcomers = (name for name in names if name not in seated)
    if size == len(before):
        return tuple(name if name in present else next(newcomers) for name in before)
    return (*(name for name in before if name in present), *newcomers)[:size]


class Seating:
    """`size` seats for some of the nodes in `where`, which is in the order of their arrival."""

    def __init__(self, where: Mapping[str, Location], size: int, stages: int) -> None:
        self._where, self._size = where, size
        self._depth = max(map(len, where.values()))
        bounds = sorted({stage * size // stages for stage in range(stages + 1)})
        self._stages = [slice(*ends) for ends in pairwise(bounds)]

    def refill(self, before: Sequence[str]) -> tuple[str, ...]:
        """Moves no node that is still there. A free seat goes to the nearest of the others."""
        where, seats, seated = self._where, list(before), set(before)
        spares = grouped((name for name in where if name not in seated), where)
        team = self._census(name for name in before if name in where)
        for stage in self._stages:
            if free := [i for i in range(self._size)[stage] if before[i] not in where]:
                mates = self._census(name for name in before[stage] if name in where)
                pull = {n: [(-mates[d], -team[d]) for d in domains(where[n])] for n in spares}
                spares.sort(key=pull.__getitem__)
                for number in free:
                    seats[number] = spares.pop(0)
        return tuple(seats)

    def arrange(self, before: Sequence[str]) -> tuple[str, ...]:
        """The closest order found. Nodes change their seats only for a closer one."""
        where = self._where
        kept = seat(list(where), before, self._size)
        if not self._depth:
            return kept
        by_seniority = list(dict.fromkeys([*kept, *where]))
        team = grouped(self._closest(by_seniority, self._size), where)
        return min(kept, tuple(team), self._stage_by_stage(team), key=self.spread)

    def spread(self, seats: Sequence[str]) -> list[tuple[int, int]]:
        """For each level, the domains that the stages span, and the borders along the seats."""
        spread = []
        for level in range(1, self._depth + 1):
            row = [self._where[name][:level] for name in seats]
            spanned = sum(len(set(row[stage])) for stage in self._stages)
            spread.append((spanned, sum(one != other for one, other in pairwise(row))))
        return spread

    def _stage_by_stage(self, team: list[str]) -> tuple[str, ...]:
        """So that a rack of an odd size does not push every later stage across a border."""
        order = {name: number for number, name in enumerate(team)}
        left, stages = dict(order), []
        for stage in self._stages:
            members = self._closest(list(left), stage.stop - stage.start)
            stages.append(sorted(left.pop(name) for name in members))
        return tuple(team[number] for members in sorted(stages) for number in members)

    def _closest(self, names: list[str], count: int, level: int = 0) -> list[str]:
        """Takes the largest domains whole, and the rest from the one that suits it best."""
        if level == self._depth or count == len(names):
            return names[:count]
        members = defaultdict(list)
        for name in names:
            members[self._where[name][level]].append(name)
        groups = sorted(members.values(), key=len, reverse=True)
        taken: list[str] = []
        while len(groups[0]) < count - len(taken):
            taken += groups.pop(0)
        rest = count - len(taken)
        options = [(self._closest(g, rest, level + 1), len(g)) for g in groups if len(g) >= rest]
        return taken + min(options, key=lambda option: (self._span(option[0]), option[1]))[0]

    def _span(self, names: list[str]) -> list[int]:
        places = {self._where[name] for name in names}
        return [len({place[: level + 1] for place in places}) for level in range(self._depth)]

    def _census(self, names: Iterable[str]) -> Counter[Location]:
        return Counter(domain for name in names for domain in domains(self._where[name]))
