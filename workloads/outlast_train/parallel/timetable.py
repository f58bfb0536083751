"""When each stage of a pipeline sends and receives.

A transfer blocks both ends, so two stages that post theirs in different orders hang. Every stage
therefore plays the whole pipeline through on the same ideal clock, and posts by that clock.
"""

from collections import defaultdict, deque
from functools import lru_cache
from typing import NamedTuple

from outlast_core.planning.layout import Layout
from outlast_core.planning.schedule import Pass, passes_of

_FORWARD_TIME, _BACKWARD_TIME = 1, 2


class Turn(NamedTuple):
    stage: int
    work: Pass


class Transfer(NamedTuple):
    """Takes what one pass has made to the pass that needs it."""

    source: Turn
    target: Turn


class Slot(NamedTuple):
    work: Pass
    start: int
    end: int


class Timetable(NamedTuple):
    slots: list[Slot]
    exchanges: list[tuple[int, list[Transfer]]]
    """By time. The transfers of one time are posted together."""


@lru_cache(64)
def timetable(layout: Layout, stage: int, count: int, training: bool) -> Timetable:
    queues = [
        deque(each for each in passes_of(layout, number, count) if training or not each.backward)
        for number in range(layout.pp)
    ]
    ends: dict[Turn, int] = {}
    clocks, slots = [0] * layout.pp, []
    exchanges = defaultdict[int, list[Transfer]](list)
    while any(queues):
        before = len(ends)
        for number, queue in enumerate(queues):
            while queue:
                turn = Turn(number, queue[0])
                source = _source(layout, turn)
                if source and source not in ends:
                    break
                work, start = queue.popleft(), max(clocks[number], ends[source] if source else 0)
                duration = _BACKWARD_TIME if work.backward else _FORWARD_TIME
                ends[turn] = clocks[number] = start + duration
                if number == stage:
                    slots.append(Slot(work, start, ends[turn]))
                if source and stage in (number, source.stage):
                    exchanges[ends[source]].append(Transfer(source, turn))
        assert len(ends) > before, "the stages wait for each other"
    return Timetable(slots, sorted(exchanges.items()))


def _source(layout: Layout, turn: Turn) -> Turn | None:
    """The pass whose result `turn` starts from. The model's two ends have none."""
    place = turn.work.chunk * layout.pp + turn.stage + (1 if turn.work.backward else -1)
    chunk, stage = divmod(place, layout.pp)
    if chunk not in range(layout.interleave):
        return None
    return Turn(stage, turn.work._replace(chunk=chunk))
