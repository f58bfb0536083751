"""Why a layout was chosen, and why another was not."""

from collections.abc import Iterator

from outlast_core.planning.candidates import Candidates
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import USABLE_SHARE, fits, peak_bytes
from outlast_core.planning.step_time import StepTime, step_seconds, step_time
from outlast_core.planning.workload import Workload

_CAUSES = {
    "compute": "smaller matrix products",
    "recompute": "recompute",
    "tensor": "TP's collectives",
    "pipeline": "the pipeline's idle time",
    "batch": "unequal shares of the batch",
    "replicas": "ZeRO's collectives",
    "optimizer": "the optimizer",
}


def why_chosen(candidates: Candidates, layout: Layout, others: list[Layout]) -> list[str]:
    work = candidates.work
    first = "uses the most workers, as replicas if possible" if work.device.is_cpu else "fastest"
    seconds = step_seconds(work, layout)
    if not work.device.is_cpu and any(step_seconds(work, other) < seconds for other in others):
        first += " that leaves at most one node idle"
    pinned = [name for name, pin in candidates.pins.model_dump().items() if pin]
    first += f", with {', '.join(pinned)} pinned" if pinned else ""
    return [first, *_price_of_plainer(candidates, layout)]


def why_not(work: Workload, layout: Layout, chosen: Layout) -> str:
    if work.device.is_cpu and layout.world_size < chosen.world_size:
        return "fewer workers"
    if work.device.is_cpu and layout.dp < chosen.dp:
        return "fewer replicas"
    own, best = step_time(work, layout), step_time(work, chosen)
    if sum(own) < sum(best):
        return f"{1 - sum(own) / sum(best):.1%} less time, but leaves several nodes idle"
    # With fewer workers each has more to do, which is no fault of the layout's other parts.
    load = chosen.world_size / layout.world_size
    parts = zip(StepTime._fields, own, best, strict=True)
    losses = {_CAUSES[name]: mine / load - theirs for name, mine, theirs in parts}
    losses["idle workers"] = sum(own) * (1 - 1 / load)
    return f"{sum(own) / sum(best) - 1:.1%} more time: {max(losses, key=losses.__getitem__)}"


def _price_of_plainer(candidates: Candidates, layout: Layout) -> Iterator[str]:
    work, pins = candidates.work, candidates.pins
    usable = f"{USABLE_SHARE * work.device.memory_bytes / 2**30:.1f} GiB is usable"
    for name, plain, words in (
        ("recompute", "none", "without recompute"),
        ("zero", 1, "under ZeRO 1"),
        ("interleave", 1, "without interleaving"),
    ):
        if getattr(pins, name) or getattr(layout, name) == plain:
            continue
        plainer = layout.model_copy(update={name: plain})
        if fits(work, plainer):
            longer = step_seconds(work, plainer) / step_seconds(work, layout) - 1
            yield f"{words} a step would take {longer:.1%} longer"
        else:
            needs = peak_bytes(work, plainer) / 2**30
            yield f"{words} a worker would need {needs:.1f} GiB, and {usable}"
