"""Plans layouts, and leaner ones once memory has run out."""

import contextlib
from collections.abc import Callable

from outlast_core.planning.devices import Device
from outlast_core.planning.memory import USABLE_SHARE
from outlast_core.planning.planner import NothingFitsError, Plan

_CLEARLY_LEANER = 0.85
_RELAXATION = 1.25


class Layouts:
    def __init__(self, plan: Callable[[int, Device], Plan]) -> None:
        self._plan = plan
        self._too_much: set[int] = set()
        self._known: dict[tuple[int, Device], Plan | NothingFitsError] = {}

    def plan(self, nodes: int, device: Device) -> Plan | NothingFitsError:
        if (nodes, device) not in self._known:
            self._known[nodes, device] = self._search(nodes, device)
        return self._known[nodes, device]

    def ran_out(self, plan: Plan, device: Device) -> bool:
        """Returns whether there is a leaner layout for the same nodes."""
        self._too_much.add(plan.memory_bytes)
        self._known.clear()
        leaner = self.plan(plan.nodes, device)
        return isinstance(leaner, Plan) and leaner.memory_bytes < plan.memory_bytes

    def _search(self, nodes: int, device: Device) -> Plan | NothingFitsError:
        for limit in self._limits(device.memory_bytes * USABLE_SHARE):
            smaller = device.model_copy(update={"memory_bytes": int(limit / USABLE_SHARE)})
            with contextlib.suppress(NothingFitsError):
                return self._plan(nodes, smaller)
        try:
            return self._plan(nodes, device)
        except NothingFitsError as refusal:
            return refusal

    def _limits(self, usable: float) -> list[float]:
        """Below each size that ran out. They rise again, since fewer nodes each need more, and
        something else may have taken the memory that was missing."""
        limits = [limit for size in self._too_much for limit in (_CLEARLY_LEANER * size, size - 1)]
        relaxed: float = min(self._too_much, default=usable)
        while (relaxed := relaxed * _RELAXATION) < usable:
            limits.append(relaxed)
        return sorted(limit for limit in limits if limit < usable)
