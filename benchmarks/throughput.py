"""Tokens per second of Outlast's engine beside the `transformers` Trainer and torchtitan.

All train the same shape on the same rows of Python's own source, with AdamW and clipping, on the
same cores. Each side first finds its best settings; then Outlast takes turns with each peer, step
by step. A figure is the median of the steps after the first. Single runs go to stderr.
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

import numpy as np
import torch
from throughput_peak import FORMULA, flops_per_token, measured_peak
from throughput_sides import SIDES, Figures, Runner, Side, contest, set_as
from throughput_trial import CLOCKS, Trial, make_job, source_rows

from outlast_api.model_spec import PRESETS

NEAR_PEAK = 0.7
"""Above this share of the peak, the goal is to halve what a peer leaves unused."""
COLUMNS = (
    *("Preset", "Vocabulary", "Precision", "Workers", "Peer", "Its tokens/s", "Outlast's"),
    *("Lead (quartiles)", "Goal", "The peer's settings", "Outlast's"),
)


def sizes_for(workers: int, options: argparse.Namespace) -> list[int]:
    return sorted({min(size, options.batch // workers) for size in options.micro_batches})


def best_settings(runner: Runner, trial: Trial, options: argparse.Namespace) -> Figures:
    """With no speed, if there was nothing to choose."""
    offered = [s for s in runner.side.switches if s != "replicated" or trial.workers > 1]
    trial = replace(trial, switches=frozenset(offered) & set(options.on))
    tried = [switch for switch in offered if switch not in options.on + options.off]
    sizes = sizes_for(trial.workers, options)
    if len(sizes) == 1 and not tried:
        return Figures(0, sizes[0], trial.switches)
    return runner.search(trial, sizes, tried)


def speed_cell(figures: Figures, peak_speed: float) -> str:
    speed = f"{figures.tokens_per_second:,.0f} ({figures.tokens_per_second / peak_speed:.0%})"
    return ", ".join(filter(None, [speed, figures.remarks]))


def cells_of(peer: Side, ours: Figures, theirs: Figures, peak_speed: float) -> list[str]:
    lead = goal = ""
    if ours.step_seconds and theirs.step_seconds:
        ratios = np.divide(theirs.step_seconds, ours.step_seconds)
        low, ratio, high = np.quantile(ratios, [0.25, 0.5, 0.75])
        lead = f"{ratio:.2f} ({low:.2f} to {high:.2f})"
        share = theirs.tokens_per_second / peak_speed
        wanted = (1 + share) / 2 / share if share > NEAR_PEAK else peer.goal
        goal = f"{wanted:.2f}, {'met' if ratio >= wanted else 'missed'}"
    speeds = speed_cell(theirs, peak_speed), speed_cell(ours, peak_speed)
    return [peer.title, *speeds, lead, goal, theirs.settings, ours.settings]


def rows_of(
    runners: list[Runner], trial: Trial, options: argparse.Namespace, peak_speed: float
) -> Iterator[list[str]]:
    training = trial.job.training.model_copy(update={"steps": 1 + options.search_steps})
    short = replace(trial, job=trial.job.model_copy(update={"training": training}))
    best = {runner: set_as(trial, best_settings(runner, short, options)) for runner in runners}
    ours, *peers = runners
    if not peers:
        alone = ours.measure(best[ours])
        yield ["", "", speed_cell(alone, peak_speed), "", "", "", alone.settings]
    for peer in peers:
        yield cells_of(peer.side, *contest(ours, peer, (best[ours], best[peer])), peak_speed)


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
    add("--search-steps", type=int, default=2, help="timed steps with each setting")
    add("--steps", type=int, default=7, help="timed steps with the best settings")
    add("--threads", type=int, default=torch.get_num_threads(), help="of all workers together")
    add("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    options.on += ["compiled"] * options.compile_peer
    on_cpu = options.gpu is None
    options.workers = options.workers or ([1, 2] if on_cpu and options.threads % 2 == 0 else [1])
    options.sides = list(dict.fromkeys(["outlast", *options.sides]))
    if min(options.search_steps, options.batch, *options.workers, *options.micro_batches) < 1:
        parser.error("--search-steps, --batch, --workers and --micro-batches must be at least 1")
    if options.steps < options.search_steps:
        parser.error("--steps must be at least --search-steps")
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
    print(
        f"torch {torch.__version__}, {options.threads} threads, {options.clock} clock, "
        f"{options.batch} rows of {options.length} tokens in a step\n"
        f"Peak GFLOP/s: {listed}\n{FORMULA}\n\n| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}",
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
                peak_speed = peaks[precision] / flops_per_token(job)
                for cells in rows_of(runners, trial, options, peak_speed):
                    row = [preset, f"{vocabulary:,}", precision, str(workers), *cells]
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
