"""Tokens per second of Outlast's engine beside the `transformers` Trainer and torchtitan.

All train the same shape on the same rows of Python's own source, with AdamW and clipping, on the
same cores. Each side first finds its best settings; then they take turns. A run's figure is its
median step after the first, and a side's figure is its median run. Single runs go to stderr.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import product

import torch
from throughput_peak import FORMULA, flops_per_token, measured_peak
from throughput_sides import SIDES, Figures, Runner, Side, set_as, speed_of
from throughput_trial import CLOCKS, Trial, make_job, source_rows

from outlast_api.model_spec import PRESETS

NEAR_PEAK = 0.7
"""Above this share of the peak, the goal is to halve what a peer leaves unused."""
COLUMNS = "Preset", "Vocabulary", "Precision", "Workers", "Side", "Settings", "Tokens/s", "Of peak"


def sizes_for(workers: int, options: argparse.Namespace) -> list[int]:
    return sorted({min(size, options.batch // workers) for size in options.micro_batches})


def best_settings(runner: Runner, trial: Trial, options: argparse.Namespace) -> Figures:
    """With no speed, if there was nothing to choose."""
    offered = [s for s in runner.side.switches if s != "replicated" or trial.workers > 1]
    trial = replace(trial, switches=frozenset(offered) & set(options.on))
    tried = [switch for switch in offered if switch not in options.on + options.off]
    sizes = sizes_for(trial.workers, options)
    if len(sizes) == 1 and not tried and options.repeats:
        return Figures(0, sizes[0], trial.switches)
    return runner.search(trial, sizes, tried)


def take_turns(
    runners: list[Runner], trial: Trial, options: argparse.Namespace
) -> dict[Side, list[Figures]]:
    best = {runner: best_settings(runner, trial, options) for runner in runners}
    runs: dict[Side, list[Figures]] = {runner.side: [] for runner in runners}
    for _, runner in product(range(options.repeats), runners):
        runs[runner.side].append(runner.measure(set_as(trial, best[runner])))
    return {runner.side: runs[runner.side] or [best[runner]] for runner in runners}


def median_run(runs: list[Figures]) -> Figures:
    return sorted(runs, key=speed_of)[len(runs) // 2]


def rows_of(runs: dict[Side, list[Figures]], peak_speed: float) -> Iterator[list[str]]:
    ours = runs.get(SIDES["outlast"])
    for side, theirs in runs.items():
        figures = median_run(theirs)
        share = figures.tokens_per_second / peak_speed
        speed = ", ".join(filter(None, [f"{figures.tokens_per_second:,.0f}", figures.remarks]))
        lead = goal = ""
        if ours and theirs is not ours and all(map(speed_of, theirs)):
            ratios = [speed_of(a) / speed_of(b) for a, b in zip(ours, theirs, strict=True)]
            ratio = speed_of(median_run(ours)) / speed_of(figures)
            lead = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            wanted = (1 + share) / 2 / share if share > NEAR_PEAK else side.goal
            goal = f"{wanted:.2f}, {'met' if ratio >= wanted else 'missed'}"
        yield [side.title, figures.settings, speed, f"{share:.0%}", lead, goal]


def parse_options() -> argparse.Namespace:
    installed = [name for name, side in SIDES.items() if find_spec(side.package)]
    switches = sorted({switch for side in SIDES.values() for switch in side.switches})
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sides", nargs="+", choices=SIDES, default=installed, help="default: those installed")
    add("--presets", nargs="+", choices=PRESETS, default=["tiny", "small"])
    add("--vocabularies", nargs="+", type=int, default=[512, 102_400])
    add("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    add("--workers", nargs="+", type=int, help="they share the threads; default: 1 and 2 on a CPU")
    add("--layers", type=int, help="in place of the preset's")
    add("--gpu", type=int, help="its index; by default the CPU trains")
    add("--on", nargs="+", choices=switches, default=[], help="peers' settings to use untried")
    add("--off", nargs="+", choices=switches, default=[], help="peers' settings not to try")
    add("--compile-peer", action="store_true", help="the same as --on compiled")
    add("--length", type=int, default=256, help="tokens in a row")
    add("--batch", type=int, default=8, help="rows in a step")
    add("--micro-batches", nargs="+", type=int, default=[2, 4, 8])
    add("--steps", type=int, default=3, help="timed steps in a run")
    add("--repeats", type=int, default=3, help="turns; 0 takes each side's best run of the search")
    add("--threads", type=int, default=torch.get_num_threads(), help="of all workers together")
    add("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    options.on += ["compiled"] * options.compile_peer
    on_cpu = options.gpu is None
    options.workers = options.workers or ([1, 2] if on_cpu and options.threads % 2 == 0 else [1])
    if min(options.steps, options.batch, *options.workers, *options.micro_batches) < 1:
        parser.error("--steps, --batch, --workers and --micro-batches must be at least 1")
    if missing := [SIDES[name].package for name in options.sides if name not in installed]:
        parser.error(f"--sides: {missing[0]} is not installed; see docs/benchmarks.md")
    if not on_cpu and options.workers != [1]:
        parser.error("--gpu takes one worker")
    for workers in options.workers:
        if options.threads % workers or options.batch % workers:
            parser.error("each of --workers must divide --threads and --batch")
        if any(options.batch // workers % size for size in sizes_for(workers, options)):
            parser.error("each of --micro-batches must divide a worker's part of --batch")
    return options


def measure_peaks(options: argparse.Namespace) -> dict[str, float]:
    machine = options.threads, options.clock, options.gpu
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return {p: process.submit(measured_peak, p, *machine).result() for p in options.precisions}


def main() -> None:
    options = parse_options()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if options.gpu is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_forkserver_preload(["throughput_sides"])
    peaks = measure_peaks(options)
    listed = ", ".join(f"{peak / 1e9:,.0f} in {precision}" for precision, peak in peaks.items())
    columns = [*COLUMNS, "Outlast's lead (range)", "Goal"]
    print(
        f"torch {torch.__version__}, {options.threads} threads, {options.clock} clock, "
        f"{options.batch} rows of {options.length} tokens in a step\n"
        f"Peak GFLOP/s: {listed}\n{FORMULA}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}",
        flush=True,
    )
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(Runner(SIDES[name]))) for name in options.sides]
        for case in product(options.presets, options.vocabularies, options.precisions):
            (preset, vocabulary, precision), job = case, make_job(*case, options)
            rows = source_rows(vocabulary, job.training.steps * options.batch, options.length)
            print(f"{preset}: {job.model.parameters:,} parameters", file=sys.stderr)
            for workers in options.workers:
                threads = options.threads // workers
                trial = Trial(job, rows, 1, threads, options.clock, options.gpu, workers)
                runs = take_turns(runners, trial, options)
                for cells in rows_of(runs, peaks[precision] / flops_per_token(job)):
                    row = [preset, f"{vocabulary:,}", precision, str(workers), *cells]
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
