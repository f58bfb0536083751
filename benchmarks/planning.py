"""How good the examples' layouts are on every node count, and how long planning takes.

Needs no GPU. Run it as `python -m benchmarks.planning`.
"""

import argparse
import time
from typing import NamedTuple

from benchmarks.memory_plans import OBJECTIVES, SIZES, described, example_spec
from outlast_core.planning.devices import DEFAULT_GPU, GPU_NAMES, known_gpu
from outlast_core.planning.planner import Plan, plan_layout
from outlast_core.planning.resolve import estimate_batch_size

LEAST_THROUGHPUT = {"pretrain": 0.9, "sft": 0.85, "dpo": 0.85}
_MOST_SECONDS = 0.2


class Trial(NamedTuple):
    nodes: int
    plan: Plan
    throughput: float
    """For each GPU, idle ones too, as a share of that on nodes.count."""
    seconds: float
    """The processor time that planning took."""


def sweep(
    size: str, objective: str, sample_tokens: float | None = None, gpu: str = DEFAULT_GPU
) -> list[Trial]:
    spec = example_spec(size, objective)
    model = spec.model.architecture()
    batch_size = estimate_batch_size(spec, model)
    plans = {}
    for nodes in range(spec.nodes.min, spec.nodes.count + 1):
        started = time.process_time()
        plan = plan_layout(spec, model, batch_size, nodes, known_gpu(gpu), sample_tokens)
        plans[nodes] = plan, time.process_time() - started
    full = spec.nodes.count * plans[spec.nodes.count][0].step_seconds
    return [
        Trial(nodes, plan, full / (nodes * plan.step_seconds), seconds)
        for nodes, (plan, seconds) in plans.items()
    ]


def summary(trials: list[Trial], objective: str) -> str:
    worst = min(trials, key=lambda trial: trial.throughput)
    idle = max(trial.nodes - trial.plan.nodes for trial in trials)
    seconds = max(trial.seconds for trial in trials)
    met = worst.throughput >= LEAST_THROUGHPUT[objective] and idle <= 1 and seconds < _MOST_SECONDS
    batches = {trial.plan.work.global_batch_size for trial in trials if trial.plan.work}
    cells = (
        f"{trials[0].nodes}-{trials[-1].nodes}",
        ", ".join(f"{batch:,}" for batch in batches),
        f"{max(trial.plan.memory_bytes for trial in trials) / 2**30:.1f} GiB",
        str(idle),
        f"{worst.throughput:.1%}, on {worst.nodes}",
        f"{seconds:.3f} s",
        "met" if met else "missed",
    )
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", choices=GPU_NAMES, default=DEFAULT_GPU)
    parser.add_argument("--each", action="store_true", help="also print every layout")
    parser.add_argument(
        "--sample-tokens",
        type=float,
        help="the mean size of a conversation or pair (default: the largest, as in `outlast plan`)",
    )
    options, details = parser.parse_args(), []
    print("| Job | Nodes | Batch | Most memory | Most idle | Least throughput | Longest | Goal |")
    print("|---" * 8 + "|")
    for size in SIZES:
        for objective in OBJECTIVES:
            trials = sweep(size, objective, options.sample_tokens, options.gpu)
            print(f"| {size} {objective} | {summary(trials, objective)} |", flush=True)
            details += [
                f"{size} {objective} on {plan.nodes} of {nodes}: {described(plan.layout)}; "
                f"{plan.mfu:.1%} MFU, throughput {throughput:.1%}"
                for nodes, plan, throughput, _ in trials
            ]
    if options.each:
        print("", *details, sep="\n")


if __name__ == "__main__":
    main()
