"""Keeps jobs from each holding some nodes, while none has enough to train.

Such jobs publish a claim. One of them stays, and the others free their workers for a while.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from outlast_api.job import NodesSpec
from outlast_api.status import JobStatus, Ledger
from outlast_operator.observation import Cause, Claim, Observation, Pod, State

# A job claims after this long. It gives way after twice as long, so that it has seen all rivals.
# That doubles each time, so that jobs that cannot use each other's nodes soon stop.
SETTLING_TIME = timedelta(seconds=5)
MOST_DOUBLINGS = 8
LONGEST_WAIT = timedelta(minutes=2)

GAVE_WAY = Cause(
    "GaveWay",
    "this job and another each held too few nodes to train, so this one freed its own; "
    "it asks again once the other has enough",
)


@dataclass(frozen=True)
class Turn:
    ledger: Ledger
    claim: Claim | None = None


def follow(
    status: JobStatus, seen: Observation, nodes: NodesSpec, needed: int, workers: list[Pod]
) -> Turn:
    book = status.ledger
    if seen.report and seen.report.phase == "Running":
        return Turn(book.model_copy(update={"turns_given": 0, "gives_way_until": None}))
    if book.gives_way_until:
        waits = seen.rivals and seen.now < book.gives_way_until
        return Turn(book if waits else book.model_copy(update={"gives_way_until": None}))
    placed = [pod for pod in workers if pod.machine]
    waited = _time_hindered(seen, workers, placed)
    if waited < SETTLING_TIME or not (0 < len(placed) < needed and _can_save(status, seen, placed)):
        return Turn(book)
    size, created = nodes.gpus_per_node or 1, seen.resource["metadata"]["creationTimestamp"]
    claim = Claim(
        precedence=(-book.turns_given, status.start_time is None, created, seen.identity.uid),
        on_gpus=nodes.gpus_per_node > 0,
        holds=len(placed) * size,
        lacks=(needed - len(placed)) * size,
    )
    patience = SETTLING_TIME * 2 ** min(book.turns_given + 1, MOST_DOUBLINGS)
    if waited < patience or _winner(claim, seen.rivals) in (None, claim):
        return Turn(book, claim)
    given = {"turns_given": book.turns_given + 1, "gives_way_until": seen.now + LONGEST_WAIT}
    return Turn(book.model_copy(update=given))


def _can_save(status: JobStatus, seen: Observation, placed: list[Pod]) -> bool:
    """Workers that leave store what they hold, but only through a head that hears them."""
    if not status.start_time:
        return True
    report, running = seen.in_charge, {pod.name for pod in placed if pod.address}
    return bool(report and not report.saves_behind and running <= set(report.connected))


def _time_hindered(seen: Observation, workers: list[Pod], placed: list[Pod]) -> timedelta:
    since = [pod.changed for pod in workers if pod.state is State.UNSCHEDULABLE]
    if seen.refusal and placed:
        # A pod that a quota refuses does not exist, so the last one that got in tells the time.
        since.append(max(pod.created for pod in placed))
    return seen.now - min(since, default=seen.now)


def _winner(own: Claim, rivals: Iterable[Claim]) -> Claim | None:
    """The first of those that would have enough with what the others hold."""
    claims = [own, *(each for each in rivals if each.on_gpus == own.on_gpus)]
    held = sum(each.holds for each in claims)
    return min((each for each in claims if each.holds + each.lacks <= held), default=None)
