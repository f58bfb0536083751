"""Pass or fail, from what was measured. Pure: no clock, no store and no cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_low
from typing import Any, Literal, NamedTuple

from outlast_api.quantities import parse_seconds
from outlast_api.schema import Record
from outlast_api.training_spec import Precision
from outlast_core.output.link import LinkSpeed
from outlast_core.output.log import Commit
from outlast_core.planning.planner import Plan

Steps = Sequence[Mapping[str, Any]]
Check = Literal["mfu", "link", "s3", "recovery", "result"]

COMPARED_STEPS = 20
TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "bf16": 1e-2}
_TIMED_STEPS = 10
_MFU_SHARE, _LINK_SHARE = 0.8, 0.5
# The planner's speeds for a CPU are only nominal.
_CPU_SHARE = 0.05
_SAVES_IN_AN_INTERVAL = 2
# After this long without enough nodes, a job frees those that it has.
_LONGEST_PAUSE_SECONDS = 600.0
_EXACT_KEYS = ("sampleDigest", "learningRate", "stepTokens", "totalTokens")

_ADVICE: dict[Check, str] = {
    "mfu": "If the link fails too, mend that first. Otherwise look for a GPU that is throttled or "
    "shared (nvidia-smi -q -d PERFORMANCE), and for workers that get too few CPUs.",
    "link": "Check that the worker template asks for all of the node's RDMA or EFA devices, that "
    "memlock is unlimited and that GPUDirect RDMA is on. NCCL_DEBUG=INFO shows what NCCL uses. "
    "One slow node slows all.",
    "s3": "Check that the bucket is in the nodes' region, and is not reached through a NAT gateway "
    "or a proxy. Or raise checkpoint.maxInterval.",
    "recovery": "See whether a new worker is scheduled and gets its image soon, whether the job's "
    "pods can reach each other on any port, and whether they can read the output.",
    "result": "Do not train here until this is explained. Run again on each half of the nodes, to "
    "find one whose GPU, memory or network corrupts data.",
}


@dataclass(frozen=True)
class Evidence:
    """What a run that was cut short did not get to is empty."""

    precision: Precision
    max_interval: str
    workers_per_node: int
    broken: Steps = ()
    unbroken: Steps = ()
    broken_attempt: int | None = None
    """The one in which the pod was deleted."""
    link: LinkSpeed | None = None
    transport: str | None = None
    plan: Plan | None = None
    commits: Sequence[Commit] = ()
    trouble: str | None = None
    """Why the run was cut short."""


class Minimums(NamedTuple):
    """The user's own thresholds. Bandwidths are in bytes a second."""

    mfu: float | None = None
    link: float | None = None
    s3: float | None = None


class Verdict(Record):
    check: Check
    passed: bool
    value: float | None = None
    threshold: float | None = None
    found: str
    needed: str | None = None
    advice: str | None = None


def judge(evidence: Evidence, least: Minimums) -> list[Verdict]:
    verdicts: dict[Check, Verdict | None] = {
        "mfu": _mfu(evidence, least.mfu),
        "link": _link(evidence, least.link),
        "s3": _s3(evidence, least.s3),
        "recovery": _recovery(evidence),
        "result": _result(evidence),
    }
    return [
        verdict or Verdict(check=check, passed=False, found="not measured")
        for check, verdict in verdicts.items()
    ]


def steps_after(attempt: int | None, steps: Steps) -> Steps:
    """Those to compare, of the attempts after this one."""
    later = [step for step in steps if attempt is not None and step["attempt"] > attempt]
    return later[:COMPARED_STEPS]


def _mfu(evidence: Evidence, least: float | None) -> Verdict | None:
    plan, link, steps = evidence.plan, evidence.link, evidence.unbroken or evidence.broken
    seconds = [b["time"] - a["time"] for a, b in pairwise(steps) if a["attempt"] == b["attempt"]]
    if not (plan and link and seconds):
        return None
    step_seconds, nodes = median(seconds[-_TIMED_STEPS:]), steps[-1]["nodes"]
    mfu = plan.mfu * plan.step_seconds * plan.nodes / (step_seconds * nodes)
    share = _CPU_SHARE if link.device.is_cpu else _MFU_SHARE
    why = f"{share:.0%} of the planner's {plan.mfu:.1%}" if least is None else "--min-mfu"
    least = share * plan.mfu if least is None else least
    where = f"{nodes} nodes of {evidence.workers_per_node} x {link.device.name}"
    found = f"{mfu:.1%}, at {step_seconds:.3g} s a step on {where}"
    return _verdict("mfu", mfu >= least, found, f"at least {least:.1%} ({why})", mfu, least)


def _link(evidence: Evidence, least: float | None) -> Verdict | None:
    if not (link := evidence.link):
        return None
    if evidence.broken and evidence.broken[0]["nodes"] == 1:
        advice = "Give a larger model or batch, for which the planner takes more nodes."
        return Verdict(check="link", passed=False, found="one node trained alone", advice=advice)
    planned = link.device.network_bandwidth * evidence.workers_per_node
    share = _CPU_SHARE if link.device.is_cpu else _LINK_SHARE
    why = f"{share:.0%} of the planner's {_rate(planned)}" if least is None else "--min-link"
    least, speed = share * planned if least is None else least, link.bytes_per_second
    found = f"{_rate(speed)} for each node, over {evidence.transport or 'an unknown transport'}"
    return _verdict("link", speed >= least, found, f"at least {_rate(least)} ({why})", speed, least)


def _s3(evidence: Evidence, least: float | None) -> Verdict | None:
    timed = [
        (commit.size / commit.upload_seconds, commit.size)
        for commit in evidence.commits
        if commit.size and commit.upload_seconds
    ]
    if not timed:
        return _verdict("s3", False, "no checkpoint was stored") if evidence.broken else None
    speed, size = median_low(timed)
    why = "--min-s3"
    if least is None:
        least = _SAVES_IN_AN_INTERVAL * size / parse_seconds(evidence.max_interval)
        why = f"{_SAVES_IN_AN_INTERVAL} checkpoints in {evidence.max_interval}"
    found = f"{_rate(speed)} from all nodes, for checkpoints of {_size(size)}"
    return _verdict("s3", speed >= least, found, f"at least {_rate(least)} ({why})", speed, least)


def _recovery(evidence: Evidence) -> Verdict | None:
    if evidence.broken_attempt is None:
        return None
    longest = _LONGEST_PAUSE_SECONDS
    needed = f"at most {longest:.0f} s, and from the job's own state"
    resumed = steps_after(evidence.broken_attempt, evidence.broken)
    if not resumed:
        return _verdict("recovery", False, "no step since the deletion", needed, None, longest)
    first = resumed[0]
    before = next((step for step in evidence.broken if step["step"] == first["step"] - 1), None)
    if not before:
        return _verdict("recovery", False, "it began again at step 1", needed, None, longest)
    pause = first["time"] - before["time"]
    found = f"{pause:.1f} s from step {before['step']} to the next, with a new pod"
    return _verdict("recovery", pause <= longest, found, needed, pause, longest)


def _result(evidence: Evidence) -> Verdict | None:
    resumed = steps_after(evidence.broken_attempt, evidence.broken)
    expected = {step["step"]: step for step in evidence.unbroken}
    pairs = [(step, expected[step["step"]]) for step in resumed if step["step"] in expected]
    if len(pairs) < COMPARED_STEPS:
        return None
    most = TOLERANCES[evidence.precision]
    needed = f"the same samples, and at most {most:.0e} in {evidence.precision}"
    for ours, theirs in pairs:
        if key := next((key for key in _EXACT_KEYS if ours[key] != theirs[key]), None):
            found = f"step {ours['step']} has another {key} than in the unbroken job"
            return _verdict("result", False, found, needed, None, most)
    errors = [abs(a[key] / b[key] - 1) for a, b in pairs for key in ("loss", "gradNorm")]
    span = f"steps {resumed[0]['step']} to {resumed[-1]['step']}"
    found = f"loss and gradient norm differ by up to {max(errors):.1e} in {span}"
    if len({step["attempt"] for step in evidence.unbroken}) > 1:
        found += "; the unbroken job had a restart of its own"
    return _verdict("result", all(e <= most for e in errors), found, needed, max(errors), most)


def _verdict(
    check: Check,
    passed: bool,
    found: str,
    needed: str | None = None,
    value: float | None = None,
    threshold: float | None = None,
) -> Verdict:
    return Verdict(
        check=check,
        passed=passed,
        value=value,
        threshold=threshold,
        found=found,
        needed=needed,
        advice=None if passed else _ADVICE[check],
    )


def _size(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / unit:.3g} {name}" if size < 999 * unit else f"{size / unit:,.0f} {name}"


def _rate(bytes_per_second: float) -> str:
    return f"{_size(bytes_per_second)}/s"
