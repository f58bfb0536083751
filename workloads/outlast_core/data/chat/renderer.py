"""Has conversations rendered by `render_server` processes."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from outlast_api.errors import InputError, OutlastError
from outlast_core.data.chat.examples import Entry
from outlast_core.data.chat.formatter import Setup

# The CPU time that a template has for a record, which usually takes well under a millisecond.
TEMPLATE_SECONDS = 10.0


class Renderer:
    """For any number of threads, with a process for each that is rendering."""

    def __init__(self, setup: Setup, origin: str) -> None:
        """`origin` says where the template comes from."""
        self._setup = setup
        self._origin = origin
        self._lock = threading.Lock()
        first = _Process(setup, origin)
        self._idle = [first]
        self.stop_tokens: list[str] = first.greeting["stops"]
        self.control_tokens: list[str] = first.greeting["controls"]

    def render(self, entries: list[Entry], wants_prompts: bool = False) -> list[dict[str, Any]]:
        """For each entry its `texts`, or why it is `dropped`, with a `detail`."""
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        process = idle or _Process(self._setup, self._origin)
        try:
            examples = b",".join(entry.example for entry in entries)
            process.send(b"[%d,[%b]]" % (wants_prompts, examples))
            answers = [process.receive(entry.place) for entry in entries]
        except BaseException:
            process.close()
            raise
        with self._lock:
            self._idle.append(process)
        return answers

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class _Process:
    def __init__(self, setup: Setup, origin: str) -> None:
        module = f"{__package__}.render_server"
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(TEMPLATE_SECONDS)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A signal to the job is not for it. It ends when its input does.
            start_new_session=True,
        )
        try:
            self.send(json.dumps(vars(setup)).encode())
            self.greeting = self.receive(origin)
        except BaseException:
            self.close()
            raise

    def send(self, line: bytes) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):  # `receive` says why.
            self._child.stdin.write(line + b"\n")
            self._child.stdin.flush()

    def receive(self, place: str) -> dict[str, Any]:
        assert self._child.stdout
        line = self._child.stdout.readline()
        if not line.endswith(b"\n"):
            if (status := self._child.wait()) != -signal.SIGPROF:
                raise OutlastError(f"the process that renders conversations ended with {status}")
            raise InputError(
                f"{place}: the chat template did not finish in {TEMPLATE_SECONDS:g} s; repair it"
            )
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise InputError(f"{place}: {answer['error']}")
        return answer

    def close(self) -> None:
        with suppress(BrokenPipeError), self._child:
            self._child.kill()
