"""`outlast run` as a user starts it, with the means to watch it and to break it."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.jobs import write_job
from tests.scraping import by_name, fetch
from tests.waiting import wait_until

OUTLAST = [sys.executable, "-m", "outlast"]


def outlast(*arguments):
    return subprocess.run([*OUTLAST, *map(str, arguments)], capture_output=True, text=True)


def history(output):
    done = outlast("history", output, "--json")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill(processes):
    send(processes, signal.SIGKILL)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class LocalRun:
    """On leaving the block, checks that the run has left nothing behind."""

    def __init__(self, folder, job, *arguments, environment=None):
        self._log = Path(folder) / "run.log"
        with self._log.open("w") as log:
            command = [*OUTLAST, "run", write_job(folder, job), *arguments]
            self.process = psutil.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | (environment or {})
            )
        self._seen, self._seen_at = set(), 0.0

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        print(self.said)
        try:
            if not kind:
                wait_until(lambda: not any(map(alive, self._seen)), "every process to end", 30)
                assert not self._folders()
        finally:
            self._clear_away()

    @property
    def said(self):
        return self._log.read_text()

    @property
    def log_folder(self):
        match = re.search(r"logs in (\S+/outlast-\w+)", self.said)
        return Path(match[1] if match else "/nonexistent")

    def reasons(self):
        """Of all notices so far, in order."""
        return [reason for reason, _ in self._notices() if reason not in ("Succeeded", "Stopped")]

    def notices(self, reason):
        """The messages so far that have this reason."""
        return [message for given, message in self._notices() if given == reason]

    def family(self):
        self._seen_at = time.monotonic()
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

    @property
    def metrics_url(self):
        match = re.search(r"metrics at (\S+),", self.said)
        return match and match[1]

    def metrics(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            if url := self.metrics_url:
                return by_name(fetch(url))
        return {}

    def wait_for(self, condition, what):
        def check():
            assert self.process.poll() is None, f"the run ended before {what}"
            self._watch()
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
        wait_until(lambda: self._watch() or self.process.poll() is not None, "the end", 400)
        return self.process.returncode

    def _watch(self):
        if time.monotonic() > self._seen_at + 1:
            self.family()
            # The run deletes its logs at its end, and a test may fail after that.
            for log in self.log_folder.glob("*.log"):
                with contextlib.suppress(OSError):
                    self._log.with_name(log.name).hardlink_to(log)

    def _notices(self):
        return re.findall(r"^([A-Z][A-Za-z]+): (.*)\n", self.said, re.MULTILINE)

    def _folders(self):
        """Its temporary files, and its shared memory."""
        name = self.log_folder.name
        return [*self.log_folder.parent.glob(name), *Path("/dev/shm").glob(f"{name}*")]

    def _clear_away(self):
        """What a failed test leaves."""
        self.family()
        kill([self.process, *self._seen])
        for log in sorted(self.log_folder.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-4000:]}")
        for folder in self._folders():
            shutil.rmtree(folder, ignore_errors=True)

    def _tree(self, matches):
        self.family()
        root = next(p for p in self.process.children() if alive(p) and matches(p.environ()))
        return [root, *root.children(recursive=True)]
