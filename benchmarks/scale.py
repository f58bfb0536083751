"""What the 67B on 512 GPUs costs outside its steps: checkpoints' plans, and the supervisor."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from scale_recovery import time_recoveries
from scale_state import even_layout, plan_loads, plan_saves

from outlast_api.model_spec import ModelSpec

# DP, TP and PP: on 512 ranks, and then on 504.
CHANGES = {
    (8, 8, 8): [(7, 8, 9), (63, 8, 1)],
    (32, 4, 4): [(42, 4, 3), (9, 8, 7)],
    (512, 1, 1): [(504, 1, 1)],
}


def checkpoints(options: argparse.Namespace) -> None:
    model = ModelSpec(preset="deepseek-llm-67b").architecture()
    print(
        "| Saved by | Plan, slowest rank | Manifest | Loaded by | Plan, slowest rank "
        "| Files, most | Read over wanted |\n|---|---|---|---|---|---|---|"
    )
    for before, afters in CHANGES.items():
        with tempfile.TemporaryDirectory() as name:
            folder, saved = Path(name), even_layout(model, *before)
            manifest, seconds = plan_saves(model, saved, folder)
            kilobytes = len(manifest.model_dump_json()) / 1e3
            for loaded in (even_layout(model, *after) for after in afters):
                costs = plan_loads(model, loaded, folder, options.every)
                times, files, read, wanted = zip(*costs, strict=True)
                print(
                    f"| {saved} | {seconds:.3f} s | {kilobytes:.0f} kB | {loaded} "
                    f"| {max(times):.3f} s | {max(files)} | {sum(read) / sum(wanted):.1f} |",
                    flush=True,
                )


def recoveries(options: argparse.Namespace) -> None:
    print(
        "| Agents | Supervisor's CPU time | Until ranks can meet | Until the first seal "
        "| CPU time to admit all | Cores in between |\n|---|---|---|---|---|---|"
    )
    for nodes in options.nodes:
        with tempfile.TemporaryDirectory() as folder:
            found = time_recoveries(nodes, options.shards, options.losses, Path(folder))
        met, sealed, cpu = (
            f"{median(each):.2f} s ({min(each):.2f} to {max(each):.2f})"
            for each in zip(*found.recoveries, strict=True)
        )
        print(
            f"| {nodes} | {cpu} | {met} | {sealed} "
            f"| {found.joining_cpu:.2f} s | {found.steady_cores:.2f} |",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (checkpoints, recoveries)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--every", type=int, default=1, help="plan the load of every n-th rank")
    parser.add_argument("--nodes", nargs="+", type=int, default=[64, 128], help="of 8 GPUs each")
    parser.add_argument("--shards", type=int, default=8000, help="in the job's corpus")
    parser.add_argument("--losses", type=int, default=5, help="nodes to lose, one at a time")
    options = parser.parse_args()
    if min(options.every, options.shards, options.losses, *options.nodes) < 1:
        parser.error("--every, --nodes, --shards and --losses must be at least 1")
    for name in options.parts:
        parts[name](options)
        print()


if __name__ == "__main__":
    main()
