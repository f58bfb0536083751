"""Compares the planner's memory with the dry run's, for the layouts that it chooses. Needs no GPU.

python benchmarks/memory_plans.py [--sizes 7b] [--objectives sft] [--set zero=3]
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from outlast_api.job import JobSpec
from outlast_api.jobfile import load_job, read_resources
from outlast_api.overrides import apply_override
from outlast_api.validation import parse_job
from outlast_core.planning.candidates import candidates_of
from outlast_core.planning.devices import DEFAULT_GPU, known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import stages_that_may_peak, tensor_bytes
from outlast_core.planning.planner import NothingFitsError, best_plans
from outlast_core.planning.resolve import estimate_batch_size
from outlast_core.planning.workload import Workload, workload_of
from outlast_train.dry_run.step import dry_runs

SIZES, OBJECTIVES = ("7b", "67b"), ("pretrain", "sft", "dpo")
_EXAMPLES = Path(__file__).parents[1] / "examples"
_TOLERANCE = 0.1


def example_spec(size: str, objective: str, pins: Sequence[str] = ()) -> JobSpec:
    """Fine-tuning has the pretraining example's model and nodes, and the recipe's batch."""
    path, overrides = _EXAMPLES / f"pretrain-{size}.yaml", [f"spec.parallelism.{p}" for p in pins]
    if objective == "pretrain":
        return load_job(path, overrides).spec
    (resource,) = read_resources(path)
    resource["kind"] = f"{objective.upper()}Job"
    resource["spec"] |= {"training": {"epochs": 1}, "data": {"sources": [{"uri": "chats"}]}}
    for override in overrides:
        resource = apply_override(resource, override)
    return parse_job(resource).spec


def example_work(size: str, objective: str) -> Workload:
    spec = example_spec(size, objective)
    model = spec.model.architecture(0)
    return workload_of(spec, model, estimate_batch_size(spec, model), known_gpu(DEFAULT_GPU))


def chosen_layouts(spec: JobSpec, work: Workload) -> Iterator[tuple[int, Layout]]:
    """From `min` to `count` nodes. Of layouts that differ only in DP, the one on the fewest."""
    seen, candidates = set(), candidates_of(spec, work)
    for nodes in range(spec.nodes.min or 1, spec.nodes.count + 1):
        try:
            layout = best_plans(candidates, nodes, most=1)[0].layout
        except NothingFitsError:
            continue
        if (kind := layout.model_copy(update={"dp": 1})) not in seen:
            seen.add(kind)
            yield nodes, layout


def described(layout: Layout) -> str:
    return (
        f"{layout}, ZeRO {layout.zero}, interleave {layout.interleave}, "
        f"micro-batch {layout.micro_batch_size}, recompute {layout.recompute}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--objectives", nargs="+", choices=OBJECTIVES, default=OBJECTIVES)
    parser.add_argument("--set", nargs="+", default=[], help="pins of spec.parallelism")
    options, errors = parser.parse_args(), []
    print("| Job | Nodes | Layout | Dry run | Planned | Error |\n" + "|---" * 6 + "|")
    for size in options.sizes:
        for objective in options.objectives:
            work = example_work(size, objective)
            for nodes, layout in chosen_layouts(example_spec(size, objective, options.set), work):
                stages = stages_that_may_peak(layout)
                dry = max(run.peak_bytes for run in dry_runs(work, layout, stages))
                planned = max(tensor_bytes(work, layout, stage) for stage in stages)
                errors.append(planned / dry - 1)
                print(
                    f"| {size} {objective} | {nodes} | {described(layout)} | {dry / 2**30:.1f} GiB "
                    f"| {planned / 2**30:.1f} GiB | {errors[-1]:+.1%} |",
                    flush=True,
                )
    if not errors:
        raise SystemExit("No layout fits with these pins.")
    print(f"\n{len(errors)} layouts, from {min(errors):+.1%} to {max(errors):+.1%}")
    raise SystemExit(max(map(abs, errors)) > _TOLERANCE)


if __name__ == "__main__":
    main()
