"""Samples per second of SFT and DPO beside TRL, over a whole epoch on this machine's CPU.

Both sides train the same model on the same tokens, and each run has a process to itself. The clock
runs from before the weights are read to the end of the last step, so DPO's reference is counted.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch
from tuning_trial import Trial, run_outlast
from tuning_trl import ARMS, SFT_ARMS, run_trl

from outlast_api.validation import parse_job
from outlast_runtime.preparation import prepare_output


class Case(NamedTuple):
    kind: str
    file: str
    batch: int
    steps: int
    best: str
    """TRL's fastest arm with fp32 master weights."""


CASES = {
    "sft-short": Case("SFTJob", "sft/gsm8k_train.prompt_completion.jsonl.gz", 8, 4, "single"),
    "sft-long": Case("SFTJob", "sft/glaive_en.sharegpt.json", 4, 3, "single"),
    "dpo-short": Case("DPOJob", "preference/qa_feedback_train.jsonl", 8, 2, "single"),
    "dpo-long": Case("DPOJob", "preference/dpo_mix_en.sharegpt.json", 2, 2, "single"),
}


def prepare(case: str, output: Path, options: Any) -> Trial:
    """The epoch is the file's samples that the job's first steps draw, none of them twice."""
    kind, file, batch, steps, _ = CASES[case]
    spec = {
        "model": {"weights": f"hf://{options.model}"},
        "data": {"sequenceLength": options.length, "sources": [{"uri": str(options.data / file)}]},
        "training": {"steps": options.steps or steps, "globalBatchSize": options.batch or batch},
        "nodes": {"count": 1, "gpusPerNode": 0, "workersPerNode": 1},
        "output": str(output),
    }
    header = {"apiVersion": "training.outlast.dev/v1alpha1", "kind": kind}
    job = parse_job(header | {"metadata": {"name": case}, "spec": spec})
    log = prepare_output(job.spec, lambda _line: None)
    return Trial(job.spec, log.job, options.model, options.threads, options.clock)


def measure(arm: str, trial: Trial) -> dict[str, float]:
    torch.set_num_threads(trial.threads)
    samples, began = trial.epoch(), (time.perf_counter(), time.process_time(), busy_seconds())
    with tempfile.TemporaryDirectory() as folder:
        if arm == "outlast":
            run_outlast(trial, Path(folder))
        else:
            run_trl(trial, Path(folder), samples, arm)
    others = busy_seconds() - began[2] - (time.process_time() - began[1])
    return {
        "tokens": sum(len(each.tokens) for sample in samples for each in sample) / len(samples),
        "speed": len(samples) / trial.seconds,
        "memory": trial.peak_bytes / 2**30,
        "others": others / (time.perf_counter() - began[0]),
    }


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.steal)


def print_table(results: list[dict[str, Any]]) -> None:
    print(
        "| Case | Tokens in a sample | Arm | Runs | Samples/s | Outlast's lead | Peak GiB ", end=""
    )
    print("| Other work, cores |\n|---|---|---|---|---|---|---|---|")
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in sorted(results, key=lambda result: list(CASES).index(result["case"])):
        runs.setdefault((result["case"], result["arm"]), []).append(result)
    speeds = {key: median(run["speed"] for run in each) for key, each in runs.items()}
    for (case, arm), each in runs.items():
        ours, speed = speeds.get((case, "outlast")), speeds[case, arm]
        lead = f"{ours / speed:.2f}" if ours and arm != "outlast" else ""
        memory, others = (max(run[name] for run in each) for name in ("memory", "others"))
        print(
            f"| {case} | {each[0]['tokens']:.0f} | {arm} | {len(each)} | {speed:.3f} | {lead} "
            f"| {memory:.2f} | {others:.2f} |"
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--arms", nargs="+", choices=["outlast", *ARMS])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--length", type=int, default=1024, help="the longest conversation")
    parser.add_argument("--batch", type=int, help="samples in a step; each case has a default")
    parser.add_argument("--steps", type=int, help="in an epoch; each case has a default")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--results", type=Path, help="gathers the runs of several calls")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["tuning_trial", "tuning_trl"])
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, forks, max_tasks_per_child=1) as processes,
        (options.results or Path(folder, "results")).open("a+", buffering=1) as results,
    ):
        for case in options.cases:
            trial = prepare(case, Path(folder, case), options)
            for arm in options.arms or ("outlast", CASES[case].best, "defaults"):
                if trial.job.objective == "sft" or arm not in SFT_ARMS:
                    figures = processes.submit(measure, arm, trial).result()
                    print(json.dumps({"case": case, "arm": arm} | figures), file=results)
        results.seek(0)
        print_table(list(map(json.loads, results)))


if __name__ == "__main__":
    main()
