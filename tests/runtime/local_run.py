"""`outlast run` as a user starts it, with the means to watch it and to break it."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.jobs import write_job
from tests.waiting import wait_until

OUTLAST = [sys.executable, "-m", "outlast"]


def outlast(*arguments):
    return subprocess.run([*OUTLAST, *map(str, arguments)], capture_output=True, text=True)


def history(output):
    done = outlast("history", output, "--json")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class LocalRun:
    """On leaving the block, checks that the run has left nothing behind."""

    def __init__(self, folder, job, *arguments):
        self._log = Path(folder) / "run.log"
        with self._log.open("w") as log:
            command = [*OUTLAST, "run", write_job(folder, job), *arguments]
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        print(self.said)
        if kind:
            for log in sorted(self.log_folder.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-4000:]}")
            self.family()
            kill([self.process, *self._seen])
            return
        wait_until(lambda: not any(map(alive, self._seen)), "every process to end", timeout=30)
        assert not list(Path("/dev/shm").glob(f"{self.log_folder.name}*"))
        assert not self.log_folder.exists()

    @property
    def said(self):
        return self._log.read_text()

    @property
    def log_folder(self):
        match = re.search(r"logs in (\S+)", self.said)
        return Path(match[1] if match else "/nonexistent")

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            family = self.process.children(recursive=True)
            self._seen.update(family)
            return family
        return []

    def node(self, name):
        """The node's agent, and then its descendants."""
        return self._tree(lambda environment: environment.get("OUTLAST_NODE") == name)

    def head(self):
        return self._tree(lambda environment: "OUTLAST_JOB" in environment)

    def ranks(self, name):
        servers = [p for p in self.node(name) if "outlast_runtime.fork_server" in p.cmdline()]
        return [process for process in servers if process.parent() in servers]

    def metrics(self):
        url = re.search(r"metrics at (\S+),", self.said)
        with contextlib.suppress(OSError):
            if url:
                with urllib.request.urlopen(url[1], timeout=10) as answer:
                    families = text_string_to_metric_families(answer.read().decode())
                return {s.name: s.value for family in families for s in family.samples}
        return {}

    def wait_for(self, condition, what):
        def check():
            assert self.process.poll() is None, f"the run ended before {what}"
            return condition()

        result = wait_until(check, what, timeout=240)
        self.family()
        return result

    def wait_for_steps(self, count, nodes):
        """Until `count` more steps have been taken on that many nodes, and one is stored."""
        start = None

        def taken():
            nonlocal start
            now = self.metrics()
            step = now["outlast_step"] if now.get("outlast_nodes") == nodes else None
            start = step if start is None or step is None else min(start, step)
            return step is not None and step >= start + count and now.get("outlast_checkpoint_step")

        self.wait_for(taken, f"{count} steps on {nodes} nodes")

    def finish(self):
        self.family()
        return self.process.wait(timeout=400)

    def _tree(self, matches):
        self.family()
        root = next(p for p in self.process.children() if alive(p) and matches(p.environ()))
        return [root, *root.children(recursive=True)]
