"""How long `outlast report` takes on a long run, and how large its page is.

The output is made up: a step every 13 s, a checkpoint every 5 minutes, a line in the head's log for
each step, and now and then a lost node or a loss spike. Run it as `python -m benchmarks.report`.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.observability.report.script import Script

_STEP_SECONDS = 13.0
_STEPS_PER_CHECKPOINT = 23


def make_output(folder: Path, steps: int, failures: int, seed: int) -> str:
    chance = random.Random(seed)
    start = time.time() - 1.1 * steps * _STEP_SECONDS
    script = Script(folder, steps * 5 // 4, start).claim().launch(64).wait(120)
    faults = set(chance.sample(range(100, steps), failures))
    saved = 0
    while script.step < steps:
        step = script.step + 1
        loss = 1.8 + 0.05 * seed + 9 * (1 + step / 40) ** -0.4 + chance.gauss(0, 0.02)
        script.train(
            1,
            seconds=_STEP_SECONDS * 64 / script.nodes * chance.uniform(0.99, 1.01),
            loss=loss,
            grad_norm=chance.lognormvariate(-1, 0.15) * (30 if chance.random() < 3e-5 else 1),
            learning_rate=3.2e-4 * min(step / 2000, 1),
            validation_loss=loss + 0.05 if step % 1000 == 0 else None,
        ).say(f"step {step} of {steps}, loss {loss:.4f}")
        if step % _STEPS_PER_CHECKPOINT == 0:
            saved = script.commit().step
        if step in faults:
            faults.remove(step)
            if chance.random() < 0.1:
                script.train(8, _STEP_SECONDS, loss + 3, grad_norm=9).roll_back(step + 1)
                script.launch(script.nodes, after=saved).wait(90)
            else:
                script.lose(f"worker-{chance.randrange(64)}")
                script.launch(chance.choice([56, 64, 64, 64]), after=step - 1).wait(40)
    return script.store()


def measure(outputs: list[str], page: Path, runs: int) -> str:
    """The whole command, its imports included."""
    seconds, processor = [], []
    for _ in range(runs):
        start = time.monotonic()
        command = [sys.executable, "-m", "outlast", "report", *outputs, "--to", str(page)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit("outlast report failed")
        seconds.append(time.monotonic() - start)
        processor.append(usage.ru_utime + usage.ru_stime)
    return (
        f"{statistics.median(seconds):.1f} | {statistics.median(processor):.1f} | "
        f"{page.stat().st_size / 1000:.0f} kB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--failures", type=int, default=100)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the outputs and pages in")
    options = parser.parse_args()
    print("| Outputs | Steps in each | Seconds | Processor seconds | Page |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        short = make_output(folder / "short", 1000, 1, 0)
        long = [
            make_output(folder / f"long-{n}", options.steps, options.failures, n) for n in (0, 1)
        ]
        cases = ([short], 1000), (long[:1], options.steps), (long, options.steps)
        for outputs, steps in cases:
            page = folder / f"{len(outputs)}-of-{steps}.html"
            print(f"| {len(outputs)} | {steps:,} | {measure(outputs, page, options.runs)} |")


if __name__ == "__main__":
    main()
