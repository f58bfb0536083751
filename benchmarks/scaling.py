"""Whether a sweep of tiny runs predicts a run with ten times the compute of its largest.

Needs no GPU. Run it as `python -m benchmarks.scaling`; run again, it goes on where it was.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from outlast_api.job import JobSpec
from outlast_api.jobfile import load_jobs
from outlast_core.output.history import read_history

BUDGETS = (1.25e10, 2.5e10, 5e10, 1e11)
HELD_OUT = 10 * BUDGETS[-1]
# Near what the paper's laws give at these budgets. The held-out run has them too.
SETTINGS = {"globalBatchSize": 16, "learningRate": 0.01}
# What torchrun would set for one rank on one core.
_ONE_RANK = {
    **dict.fromkeys(["RANK", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"], "0"),
    **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS"], "1"),
    "MASTER_ADDR": "127.0.0.1",
}


def base_job(data: Path) -> dict[str, object]:
    names = sorted(path.name.partition(".")[0] for path in (data / "valid").iterdir())
    shape = {"layers": 1, "hiddenSize": 32, "heads": 2, "vocabSize": 264}
    spec = {
        "model": {"shape": shape, "tokenizer": "bytes", "initStd": 0.05},
        "data": {
            "sequenceLength": 64,
            "sources": [{"uri": str(data / "train")}],
            "validation": [{"name": n, "uri": f"{data}/valid/{n}.jsonl.gz"} for n in names],
        },
        "training": {
            "steps": 1,
            "schedule": {"warmupSteps": 20},
            "precision": "fp32",
            "validationSamples": 1024,
            "validationEvery": 10**6,
            **SETTINGS,
        },
        "tokenCache": "tokens",
        "output": "sweep",
    }
    header = {"apiVersion": "training.outlast.dev/v1alpha1", "kind": "PretrainJob"}
    return {**header, "metadata": {"name": "bytes"}, "spec": spec}


def scaling(*arguments: object, to: Path) -> Path:
    command = [sys.executable, "-m", "outlast", "scaling", *map(str, arguments)]
    if not to.exists():
        to.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return to


def train(spec: JobSpec) -> float:
    """As `outlast prepare` and torchrun would. Returns the processor's time."""
    from outlast_runtime.preparation import prepare_output
    from outlast_train.__main__ import run

    prepare_output(spec, lambda _: None)
    with redirect_stdout(None):
        run(spec)
    return time.process_time()


def train_all(specs: list[JobSpec]) -> float:
    """Forked from one process, since to import torch or start Ray costs more than such a run."""
    context, total = multiprocessing.get_context("forkserver"), 0.0
    context.set_forkserver_preload(["outlast_runtime.preparation", "outlast_train.__main__"])
    for spec in specs:
        with ProcessPoolExecutor(1, context) as pool:
            total += (seconds := pool.submit(train, spec).result())
        print(f"{Path(spec.output).name}: {bits_per_byte(spec):.4f} in {seconds:.0f} s", flush=True)
    return total


def bits_per_byte(spec: JobSpec) -> float:
    return float(read_history(spec.output)[-1]["validationBitsPerByte"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/pretrain"))
    parser.add_argument("--folder", type=Path, default=Path("runs/scaling"))
    arguments = parser.parse_args()
    os.environ.update(_ONE_RANK)
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    (base := folder / "base.yaml").write_text(json.dumps(base_job(arguments.data.resolve())))

    jobs = scaling("sweep", base, "--flops", ",".join(map(str, BUDGETS)), to=folder / "sweep.yaml")
    seconds = train_all([link.job.spec for link in load_jobs(jobs)])
    fit = scaling("fit", folder / "sweep", "--json", to=folder / "fit.json")
    wish = "--flops", HELD_OUT, "--fit", fit, "--like", base, "--json"
    predicted = json.loads(scaling("suggest", *wish, to=folder / "prediction.json").read_text())
    low, high = predicted["lossInterval"]
    print(f"Predicted for {HELD_OUT:g} FLOPs: {predicted['loss']:.4f} ({low:.4f} to {high:.4f})")

    (job := folder / "held-out.yaml").write_text(json.dumps(predicted["job"]))
    changes = [f"spec.training.{key}={value}" for key, value in SETTINGS.items()]
    [link] = load_jobs(job, [*changes, "spec.output=held-out"])
    seconds += train_all([link.job.spec])
    seconds += time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    error = predicted["loss"] / bits_per_byte(link.job.spec) - 1
    print(f"The prediction is off by {error:+.2%}. All took {seconds:.0f} s of one core")


if __name__ == "__main__":
    main()
