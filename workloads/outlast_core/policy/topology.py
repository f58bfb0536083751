"""Where machines are, and how close to each other."""

from collections.abc import Iterable, Mapping, Sequence

Location = tuple[str, ...]
"""From the widest domain to the narrowest. Racks of one name in two zones are two racks."""


class Topology:
    def __init__(self) -> None:
        self._places: dict[str, Location] = {}
        self._nowhere: Location = ()

    def learn(self, places: Mapping[str, Sequence[str]]) -> None:
        """Machines do not move, so one that is left out stays where it was."""
        if not (depth := max(map(len, places.values()), default=0)):
            return
        if depth != len(self._nowhere):
            self._places, self._nowhere = {}, ("",) * depth
        for machine, place in places.items():
            self._places[machine] = (*place, *self._nowhere[len(place) :])

    def knows(self, machine: str) -> bool:
        return machine in self._places

    def place_of(self, machine: str) -> Location:
        """Unknown domains count as one, since they may well be."""
        return self._places.get(machine, self._nowhere)


def domains(location: Location) -> list[Location]:
    return [location[: level + 1] for level in range(len(location))]


def closeness(one: Location, other: Location) -> int:
    """How many domains they share."""
    differing = (level for level, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)
    return next(differing, len(one))


def grouped[T](items: Iterable[T], where: Mapping[T, Location]) -> list[T]:
    """With each domain's members side by side, and otherwise in the order given."""
    seen: dict[Location, int] = {}
    return sorted(
        items, key=lambda item: [seen.setdefault(d, len(seen)) for d in domains(where[item])]
    )
