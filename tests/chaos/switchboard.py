"""The files through which a test and the code that it injects into a run talk to each other.

A *rule* holds until it is changed. A *trap* waits for a moment, such as a save, and springs once
in the first process that gets there. The *trace* is what those processes saw.
"""

import json
import math
import os
import time
from collections import Counter
from pathlib import Path

from tests.paths import python_path

_VARIABLE = "CHAOS_SWITCHBOARD"
_HERE = Path(__file__).resolve().parent


class Switchboard:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(exist_ok=True)
        self._trace = self._folder / "trace.jsonl"
        self._trace.touch()
        self._events, self._read_to = [], 0
        self.times_armed = Counter()

    @classmethod
    def of_this_run(cls):
        return cls(os.environ[_VARIABLE])

    @property
    def environment(self):
        path = os.pathsep.join(map(str, [_HERE / "site", _HERE.parents[1]]))
        return {_VARIABLE: str(self._folder), "PYTHONPATH": python_path(path)}

    @property
    def rules(self):
        return self._read("rules") or {}

    def set(self, **rules):
        self._write("rules", self.rules | rules)

    def arm(self, moment, effect="pause", **conditions):
        """Conditions: `node`, `place` (a rank, modulo the size), `from_step`, `formed_after`."""
        self.times_armed[moment] += 1
        self._write(f"armed-{moment}", {"effect": effect, **conditions})

    def release(self, moment):
        """Lets the process go on that has paused at this moment."""
        (self._folder / f"sprung-{moment}").unlink()

    def events(self, kind):
        with self._trace.open("rb") as file:
            file.seek(self._read_to)
            whole = [line for line in file if line.endswith(b"\n")]
        self._read_to += sum(map(len, whole))
        self._events += map(json.loads, whole)
        return [event for event in self._events if event["kind"] == kind]

    def record(self, kind, **facts):
        who = {"node": os.environ.get("OUTLAST_NODE"), "pid": os.getpid()}
        with self._trace.open("a") as file:
            file.write(json.dumps({"kind": kind, "time": time.time(), **who, **facts}) + "\n")

    def reach(self, moment, rank=0, size=1, step=0, formed=math.inf):
        """Returns the effect of the trap that this process has sprung, if any."""
        trap, node = self._read(f"armed-{moment}"), os.environ.get("OUTLAST_NODE")
        if not trap or trap.get("node", node) != node:
            return None
        if step < trap.get("from_step", 0) or formed < trap.get("formed_after", 0):
            return None
        immune = self.rules.get("immune")
        if node == immune if immune else trap.get("place", rank) % size != rank:
            return None
        sprung = self._folder / f"sprung-{moment}"
        try:
            (self._folder / f"armed-{moment}").rename(sprung)
        except FileNotFoundError:
            return None
        self.record("sprung", moment=moment, effect=trap["effect"], step=step)
        while trap["effect"] == "pause" and sprung.exists():
            time.sleep(0.01)
        return trap["effect"]

    def _read(self, name):
        try:
            return json.loads((self._folder / name).read_text())
        except FileNotFoundError:
            return None

    def _write(self, name, content):
        draft = self._folder / "draft"
        draft.write_text(json.dumps(content))
        draft.rename(self._folder / name)
