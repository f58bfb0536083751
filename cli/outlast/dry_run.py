"""`outlast plan --dry-run`."""

from typing import TYPE_CHECKING, Any

from outlast.extras import require_train_extra

if TYPE_CHECKING:
    from outlast_core.planning.layout import Layout
    from outlast_core.planning.workload import Workload

_GIB = 2**30


def dry_run_figures(work: Workload, layout: Layout) -> dict[str, Any]:
    """Both memories of a stage include the same allowance for what is not a tensor."""
    require_train_extra()
    from outlast_core.planning.memory import USABLE_SHARE, allowance_bytes, memory_by_part
    from outlast_train.dry_run.step import dry_runs

    stages = []
    for stage, run in enumerate(dry_runs(work, layout, range(layout.pp))):
        parts = memory_by_part(work, layout, stage)
        planned, allowance = sum(parts.values()), allowance_bytes(parts)
        stages.append(
            {
                "stage": stage,
                "layers": layout.stage_layers[stage],
                "microBatches": run.micro_batches,
                "memoryGiB": round((run.peak_bytes + allowance) / _GIB, 3),
                "plannedGiB": round(planned / _GIB, 3),
                "allowanceGiB": round(allowance / _GIB, 3),
            }
        )
    return {
        "memoryGiB": max(stage["memoryGiB"] for stage in stages),
        "usableGiB": round(USABLE_SHARE * work.device.memory_bytes / _GIB, 3),
        "stages": stages,
    }


def dry_run_table(figures: dict[str, Any]) -> str:
    stages = figures["stages"]
    lines = [
        "Dry run: one step on fake tensors, with only enough micro-batches to reach the peak",
        "  Stage  Layers  Micro-batches     Dry run     Planned",
        *(
            "  {stage:>5}  {layers:>6}  {microBatches:>13}  {memoryGiB:>6.1f} GiB  "
            "{plannedGiB:>6.1f} GiB".format(**stage)
            for stage in stages
        ),
        f"  Both include up to {max(stage['allowanceGiB'] for stage in stages):.1f} GiB "
        "for what is not a tensor, which a dry run cannot see.",
    ]
    if figures["memoryGiB"] > figures["usableGiB"]:
        lines.append(
            f"  That is more than the {figures['usableGiB']:.1f} GiB that is usable: "
            "pin a leaner layout in spec.parallelism."
        )
    return "\n".join(lines)
