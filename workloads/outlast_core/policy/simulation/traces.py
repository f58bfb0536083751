"""When machines come and go."""

import csv
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Literal, NamedTuple

DAY_SECONDS = 86_400
# The datacentre's file names only those of its machines that ever failed.
_DATACENTRE_MACHINES = 400


class Event(NamedTuple):
    time: float
    kind: Literal["up", "notice", "down"]
    machine: str


@dataclass(frozen=True)
class Trace:
    events: tuple[Event, ...]
    seconds: float

    @classmethod
    def of(cls, events: Iterable[Event], seconds: float) -> Trace:
        within = (event for event in events if event.time < seconds)
        return cls(tuple(sorted(within, key=lambda event: event.time)), seconds)

    @property
    def peak(self) -> int:
        return max(machines for _, machines in self.healthy())

    def moments(self) -> Iterator[tuple[float, list[Event]]]:
        for time, events in groupby(self.events, key=lambda event: event.time):
            yield time, list(events)

    def healthy(self) -> list[tuple[float, int]]:
        """How many machines are up from each moment on. One that has had its notice still is."""
        changes = {0.0: 0}
        for time, kind, _ in self.events:
            changes[time] = changes.get(time, 0) + (kind == "up") - (kind == "down")
        return list(zip(changes, accumulate(changes.values()), strict=True))

    def with_notice(self, seconds: float) -> Trace:
        up_at: dict[str, float] = {}
        events = []
        for event in self.events:
            time, kind, machine = event
            if kind == "up":
                up_at[machine] = time
            else:
                events.append(Event(max(time - seconds, up_at[machine]), "notice", machine))
            events.append(event)
        return Trace.of(events, self.seconds)


def read_spot(path: Path) -> Trace:
    """Bamboo's format: milliseconds, `add` or `remove`, and a machine."""
    events = [
        Event(int(milliseconds) / 1000, "up" if change == "add" else "down", machine)
        for milliseconds, change, machine in csv.reader(path.read_text().splitlines())
    ]
    return Trace.of(events, max(event.time for event in events))


def read_datacentre(path: Path, size: int, seed: int = 0) -> list[Trace]:
    """InfiniteHBD's format. The machines are dealt at random into groups of `size`."""
    events = []
    faults: Counter[str] = Counter()
    for record in json.loads(path.read_text()):
        machine, was_down = record["node_id"], faults[record["node_id"]] > 0
        faults[machine] += 1 if record["event_type"] == "fault_start" else -1
        # Faults overlap, and a machine is down until the last of them ends.
        if was_down != (faults[machine] > 0):
            time = record["event_time"] * DAY_SECONDS
            events.append(Event(time, "up" if was_down else "down", machine))
    machines = [*faults, *(f"sound-{n}" for n in range(_DATACENTRE_MACHINES - len(faults)))]
    random.Random(seed).shuffle(machines)
    traces = []
    for first in range(0, len(machines) - size + 1, size):
        group = machines[first : first + size]
        theirs = [event for event in events if event.machine in group]
        traces.append(Trace.of([*(Event(0, "up", m) for m in group), *theirs], events[-1].time))
    return traces
