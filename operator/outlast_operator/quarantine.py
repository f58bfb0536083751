"""Keeps a job's workers off the Nodes that its supervisor or the operator has quarantined."""

from outlast_api.report import Quarantine
from outlast_api.status import JobStatus, Ledger
from outlast_operator.observation import ACTIVE, Cause, Observation, Pod, State


def in_force(stored: JobStatus, book: Ledger, seen: Observation) -> list[Quarantine]:
    """Only a supervisor that has taken the job over can lift one early."""
    inherited = [] if seen.in_charge else stored.quarantined
    reported = seen.report.quarantined if seen.report else []
    latest = {each.machine: each for each in book.avoided + inherited + reported}
    return [latest[name] for name in sorted(latest) if latest[name].until > seen.now.timestamp()]


def judge(pod: Pod, quarantined: list[Quarantine]) -> Pod:
    if pod.role != "worker":
        return pod
    why = {each.machine: each.why for each in quarantined}
    if pod.machine is None:
        if pod.state in ACTIVE and pod.avoids != why.keys():
            # A pod's affinity cannot be changed.
            cause = Cause("QuarantineChanged", "has no Node yet, and is made again")
            return pod.judged(State.DISPLACED, cause)
    elif pod.machine in why:
        cause = Cause("PodQuarantined", f"leaves {pod.machine}: {why[pod.machine]}")
        if pod.state in ACTIVE:
            return pod.judged(State.DISPLACED, cause)
        if pod.state is State.CRASHED:
            return pod.judged(State.DISRUPTED, cause)
    return pod
