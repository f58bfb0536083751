"""Judges pods by whether the supervisor hears them, which Kubernetes does not know."""

from datetime import datetime, timedelta

from outlast_api.report import Report
from outlast_api.status import Ledger, RollCall
from outlast_operator.observation import ACTIVE, Cause, Observation, Pod, State, lost_with

SILENCE = timedelta(minutes=1)
# For a pod that may still be starting, and for a silence that may be the head's own fault.
DOUBTFUL_SILENCE = timedelta(minutes=5)


def take(before: RollCall, seen: Observation) -> RollCall:
    """Time runs against a pod only while one supervisor would hear it."""
    if not (report := seen.in_charge):
        return before.model_copy(update={"deadlines": {}})
    if before.session != report.session:
        before = RollCall()
    running = {
        pod.name
        for pod in seen.pods
        if pod.role == "worker" and pod.state in ACTIVE and pod.address
    }
    present = running & {*report.connected, *report.nodes}
    head_may_be_deaf = not present and len(running) > 1

    def deadline(name: str) -> datetime:
        certain = name in before.heard and not head_may_be_deaf
        return before.deadlines.get(name) or seen.now + (SILENCE if certain else DOUBTFUL_SILENCE)

    return RollCall(
        session=report.session,
        heard=sorted(present | running.intersection(before.heard)),
        deadlines={name: deadline(name) for name in sorted(running - present)},
    )


def judge_node(pod: Pod, ledger: Ledger, report: Report | None) -> Pod:
    """A kubelet may lose the API server while its pods train on."""
    heard = report and (pod.role == "head" or pod.name in report.connected)
    if pod.out_of_touch and (pod.name in ledger.lost or not heard):
        return pod.judged(State.STRANDED, lost_with(pod.machine))
    return pod


def judge(pod: Pod, ledger: Ledger, now: datetime) -> Pod:
    deadline = ledger.roll_call.deadlines.get(pod.name)
    # The supervisor takes no lost pod back, even if its node returns.
    if pod.state in ACTIVE and (pod.name in ledger.lost or (deadline and now >= deadline)):
        cause = Cause("PodSilent", f"runs on {pod.machine}, but the head does not hear from it")
        return pod.judged(State.SILENT, cause)
    return pod
