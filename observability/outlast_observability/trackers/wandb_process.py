"""The process that runs the wandb library for a WandbLink, which also sets its environment."""

import json
import os
import shutil
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

import wandb

from outlast_api.redaction import redact

# The count of rows, and the position and the furthest step before and after the last one.
_BOOKMARK = "bookmark"
_NO_BOOKMARK = "[0, null, [[], 0]]"
_RETAKEN = "retaken/"
# In the name of a metric, wandb takes "*" for a pattern or refuses it.
_STAR = "\N{ASTERISK OPERATOR}"
_RETRIES = 3
_REQUEST_SECONDS = 15.0


class Run:
    def __init__(self, identity: dict[str, Any]) -> None:
        self._broken = threading.Event()
        self._run = wandb.init(**identity, resume="allow", settings=self._settings())
        self._defined: set[str] = set()
        self._rows: int = self._run.summary.get("_step", -1) + 1
        # A row enters the summary before it is sent, and `_step` only then.
        rows, before, after = json.loads(self._run.summary.get(_BOOKMARK) or _NO_BOOKMARK)
        self.position, self._furthest = after if self._rows >= rows else before

    def log(self, points: list[Any]) -> None:
        self._check()
        for position, time, values in points:
            before, step = (self.position, self._furthest), position[-1]
            # W&B cannot take a step back, and would draw a line that runs backwards.
            prefix = _RETAKEN if step <= self._furthest else ""
            self.position, self._furthest = position, max(self._furthest, step)
            self._rows += 1
            bookmark = json.dumps([self._rows, before, (self.position, self._furthest)])
            axis = f"{prefix}step"
            row = {axis: step, _BOOKMARK: bookmark}
            row |= {prefix + tag.replace("*", _STAR): value for tag, value in values.items()}
            self._define(row, axis)
            self._run.log(row | {"_timestamp": time})

    def _define(self, row: dict[str, Any], axis: str) -> None:
        for key in row.keys() - self._defined:
            if key in (axis, _BOOKMARK):
                self._run.define_metric(key, hidden=True)
            else:
                self._run.define_metric(key, step_metric=axis, step_sync=False)
            self._defined.add(key)

    def finish(self, phase: str) -> None:
        if phase == "Suspended":
            self._run.mark_preempting()
        # With 0, even a run that is marked so would show as finished.
        self._run.finish(int(phase != "Succeeded"))
        self._check()

    def _check(self) -> None:
        if self._broken.is_set():
            raise ConnectionError("the server no longer takes the run's steps")

    def _settings(self) -> wandb.Settings:
        return wandb.Settings(
            # Nothing but the curves and the config.
            console="off",
            disable_code=True,
            disable_git=True,
            save_code=False,
            host="outlast",
            program="outlast",
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            # Gives up soon instead of piling steps up: the history has them for the next try.
            init_timeout=2 * _REQUEST_SECONDS,
            finish_timeout=2 * _REQUEST_SECONDS,
            x_file_stream_timeout_seconds=_REQUEST_SECONDS,
            x_file_stream_retry_max=_RETRIES,
            x_skip_transaction_log=os.environ.get("WANDB_MODE") != "offline",
            stop_on_fatal_error=True,
            stop_fn=self._broken.set,
        )


def serve(link: socket.socket) -> None:
    for line in link.makefile("rb"):
        answer: dict[str, Any] = {}
        try:
            match json.loads(line):
                case {"open": identity}:
                    run = Run(identity)
                    answer["position"] = run.position
                case {"points": points}:
                    run.log(points)
                case {"finish": phase}:
                    run.finish(phase)
        except Exception as error:
            answer["error"] = redact(str(error)).strip() or type(error).__name__
        link.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
    # The head has died. Skips wandb's exit hook, which would mark the run as finished.
    if os.path.basename(home := os.getcwd()).startswith("outlast-wandb-"):
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)
