"""Plans layouts: leaner ones once memory has run out, and better ones once steps were timed."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from outlast_core.planning.correction import MODEL_ERROR, Correction, correction_from
from outlast_core.planning.devices import Device
from outlast_core.planning.memory import USABLE_SHARE, fits
from outlast_core.planning.planner import NothingFitsError, Plan, plan_of
from outlast_core.policy.running import Running

_CLEARLY_LEANER = 0.85
_RELAXATION = 1.25
# Steps are timed once an attempt has run this long, by when it has compiled and warmed up.
_SETTLING_SECONDS = 300.0
_TIMED_STEPS = 20
# A timed layout gives way only to one that should be this much faster.
_CLEARLY_FASTER = 1.05
# A network may be slow only for a while. The limit keeps layouts from swinging for ever.
_MOST_REVISIONS = 6


class Layouts:
    def __init__(self, plan: Callable[[int, Device], Plan]) -> None:
        self._plan = plan
        self._too_much: set[int] = set()
        self._known: dict[tuple[int, Device], Plan | NothingFitsError] = {}
        self._correction = Correction()
        self._timed: Plan | None = None
        self._attempt = self._timed_attempt = self._revisions = 0
        self._steps: deque[float] = deque(maxlen=_TIMED_STEPS)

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

    def step_done(self, running: Running, seconds: float | None, now: float) -> str | None:
        """Corrects the plans to come, at most once for an attempt, and returns what it found."""
        plan, timed = running.plan, running.launch.attempt == self._timed_attempt
        if not (seconds and plan.work) or running.device.is_cpu or timed:
            return None
        if running.launch.attempt != self._attempt:
            self._attempt = running.launch.attempt
            self._steps.clear()
        self._steps.append(seconds)
        if len(self._steps) < _TIMED_STEPS or now - running.launched_at < _SETTLING_SECONDS:
            return None
        paces = running.watch.paces().values()
        if not (forward := max((pace.step_seconds for pace in paces), default=0)):
            return None
        step, self._timed_attempt = median(self._steps), self._attempt
        if self._timed and plan.nodes <= self._timed.nodes:
            expected = self._correction.step_seconds(plan.work, plan.layout)
            as_expected = max(step / expected, expected / step) <= MODEL_ERROR
            if as_expected or self._revisions == _MOST_REVISIONS:
                return None
            self._revisions += 1
        found = correction_from(plan.work, plan.layout, step, forward, self._correction)
        self._correction, self._timed = found, plan
        self._known.clear()
        gpus, links, network = (f"{100 * share:.3g}%" for share in found)
        return (
            f"a step takes {step:.3g} s, for {plan.step_seconds:.3g} s planned; later layouts are "
            f"planned with GPUs at {gpus}, links in a node at {links} and the network at {network} "
            "of their assumed speed"
        )

    def _corrected(self, nodes: int, device: Device) -> Plan:
        """The choice heeds the timed steps. Its figures do not, so slow still shows as slow."""
        if not (timed := self._timed):
            return self._plan(nodes, device)
        plan = self._plan(nodes, self._correction.applied_to(device))
        assert plan.work
        work, layout = replace(plan.work, device=device), plan.layout
        if plan.nodes <= timed.nodes <= nodes and fits(work, timed.layout):
            seconds = self._correction.step_seconds(work, timed.layout)
            layout = timed.layout if seconds < _CLEARLY_FASTER * plan.step_seconds else layout
        return plan_of(work, layout)

    def _search(self, nodes: int, device: Device) -> Plan | NothingFitsError:
        for limit in self._limits(device.memory_bytes * USABLE_SHARE):
            smaller = device.model_copy(update={"memory_bytes": int(limit / USABLE_SHARE)})
            with contextlib.suppress(NothingFitsError):
                return self._corrected(nodes, smaller)
        try:
            return self._corrected(nodes, device)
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
