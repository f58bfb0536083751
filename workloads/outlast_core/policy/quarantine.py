"""What is held against the machines that a job runs on."""

from collections import defaultdict

from outlast_api.report import Quarantine
from outlast_core.policy.actions import Announce, Outbox

STRIKES = 3
QUARANTINE_SECONDS = 3600
"""Also how long a strike counts."""
LIFT_SECONDS = 120.0
FIRST_HOLD_SECONDS = 10.0
_HOLD_GROWTH = 4
# One fault often shows in several ways, as a dead rank and then a dead node.
_SAME_FAULT_SECONDS = 5.0


class Records:
    def __init__(self, outbox: Outbox) -> None:
        self.quarantined: dict[str, Quarantine] = {}
        self._outbox = outbox
        self._strikes: dict[str, list[float]] = defaultdict(list)
        self._holds: dict[str, float] = {}

    def strike(self, machine: str, why: str, now: float, hold: bool) -> None:
        """With `hold`, the machine must also stay up for a while before the job grows for it."""
        strikes = [at for at in self._strikes[machine] if now - at < QUARANTINE_SECONDS]
        if not strikes or now - strikes[-1] >= _SAME_FAULT_SECONDS:
            strikes.append(now)
        self._strikes[machine] = strikes
        if hold:
            self._holds[machine] = FIRST_HOLD_SECONDS * _HOLD_GROWTH ** (len(strikes) - 1)
        if len(strikes) >= STRIKES:
            self.quarantine(machine, f"{STRIKES} failures within an hour; last, {why}", now)

    def take_hold(self, machine: str) -> float:
        return self._holds.pop(machine, 0.0)

    def quarantine(self, machine: str, why: str, now: float) -> None:
        self._strikes.pop(machine, None)
        if machine not in self.quarantined:
            until = int(now) + QUARANTINE_SECONDS
            self.quarantined[machine] = Quarantine(machine=machine, why=why, until=until)
            message = f"keeping off {machine} for an hour: {why}"
            self._outbox.warn("NodeQuarantined", message, machine)

    def lift(self, now: float, waiting_since: float) -> list[str]:
        """Ends the quarantines that have expired, or have kept the job waiting for too long."""
        lifted = []
        for each in list(self.quarantined.values()):
            waited = now - max(waiting_since, each.until - QUARANTINE_SECONDS)
            if now >= each.until or waited >= LIFT_SECONDS:
                why = "its time is up" if now >= each.until else "no other has come"
                lifted.append(self.quarantined.pop(each.machine).machine)
                message = f"{each.machine} may be used again: {why}"
                self._outbox.add(Announce("QuarantineLifted", message))
        return lifted
