"""Trains a small model on Python's own source, on three local nodes, and kills one on the way."""

import contextlib
import glob
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

from outlast_core.output.history import read_history

JOB = Path(__file__).with_name("demo.yaml")
KILL_AFTER_STEP = 200
PROMPT = "    def __init__(self"


def start(output: Path) -> subprocess.Popen[bytes]:
    library = glob.escape(sysconfig.get_path("stdlib"))
    fields = {
        "spec.data.sources[0].uri": f"{library}/*.py",
        "spec.data.validation[0].uri": f"{library}/email/*.py",
        "spec.output": str(output),
    }
    overrides = [f"--set={path}={json.dumps(value)}" for path, value in fields.items()]
    return subprocess.Popen([sys.executable, "-m", "outlast", "run", JOB, *overrides])


def kill_a_node(run: subprocess.Popen[bytes]) -> None:
    """As a power cut would: every process of the node at once, with no warning."""
    children = psutil.Process(run.pid).children()
    node = next(child for child in children if child.environ().get("OUTLAST_NODE") == "node-3")
    for process in [node, *node.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def summarise(output: Path) -> None:
    from outlast_train.inference.sample import complete

    steps = read_history(str(output))
    print(f"\n{'steps':>9}  {'nodes':>5}  {'loss':>6}")
    for first in range(0, len(steps), 100):
        part = steps[first : first + 100]
        nodes = ">".join(dict.fromkeys(str(step["nodes"]) for step in part))
        loss = statistics.mean(step["loss"] for step in part)
        print(f"{part[0]['step']:>4}-{part[-1]['step']:<4}  {nodes:>5}  {loss:6.3f}")
    text = complete(str(output / "model"), PROMPT, max_new_tokens=300, temperature=0.6, seed=0)
    print(f"\nThe model goes on from {PROMPT.strip()!r}:\n\n{PROMPT}{text}")


def report(output: Path) -> int:
    print(flush=True)
    # Relative, since the page names its output and may be passed on.
    named = os.path.relpath(output)
    return subprocess.call([sys.executable, "-m", "outlast", "report", named, f"--to={named}.html"])


def main() -> int:
    output = JOB.resolve().parents[1] / "runs" / "demo"
    shutil.rmtree(output, ignore_errors=True)
    run = start(output)
    # Ctrl-C reaches `outlast run` too, which saves and stops.
    with contextlib.suppress(KeyboardInterrupt):
        while run.poll() is None and len(read_history(str(output))) < KILL_AFTER_STEP:
            time.sleep(0.5)
        if run.poll() is None:
            kill_a_node(run)
        run.wait()
    if run.wait() != 0:
        return run.returncode
    summarise(output)
    return report(output)


if __name__ == "__main__":
    sys.exit(main())
