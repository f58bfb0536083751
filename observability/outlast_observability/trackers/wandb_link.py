"""The head's end of Weights & Biases. The library runs in a process that may hang or crash."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from outlast_api.errors import OutlastError
from outlast_api.redaction import redact
from outlast_api.report import Phase
from outlast_api.tracking_spec import WandbSpec
from outlast_observability.trackers.points import Point, Position

ANSWER_SECONDS = 90.0
_DYING_SECONDS = 2.0
_LONGEST_ERROR = 300

# With more, wandb would see the store's credentials, and would query Kubernetes or SageMaker.
_INHERITED = {
    *("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE", "WANDB_DIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "USER"),
}


class WandbLink:
    """Each request is a line of JSON, and gets one in answer."""

    def __init__(self, spec: WandbSpec, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        self._base_url = spec.base_url
        self._run = spec.model_dump(include={"project", "entity", "tags"})
        self._run |= {"id": run_id, "name": spec.name or name, "config": config}
        self._held = ExitStack()

    def open(self) -> Position:
        environment = {k: v for k, v in os.environ.items() if k.upper() in _INHERITED}
        needed = "WANDB_DIR" if environment.get("WANDB_MODE") == "offline" else "WANDB_API_KEY"
        if not environment.get(needed):
            raise OutlastError(f"the head has no {needed}")
        # A Secret made from a file ends in a newline.
        environment[needed] = environment[needed].strip()
        if self._base_url:
            environment["WANDB_BASE_URL"] = self._base_url
        self._start(environment)
        return Position(*self._ask({"open": self._run})["position"])

    def send(self, points: Sequence[Point]) -> None:
        self._ask({"points": points})

    def finish(self, phase: Phase) -> None:
        self._ask({"finish": phase})

    def close(self) -> None:
        with suppress(OSError):
            self._held.close()

    def _start(self, environment: dict[str, str]) -> None:
        # The only place that it writes to, so the root may be read-only.
        home = tempfile.mkdtemp(prefix="outlast-wandb-")
        self._held.callback(shutil.rmtree, home, ignore_errors=True)
        if folder := environment.get("WANDB_DIR"):
            environment["WANDB_DIR"] = os.path.abspath(folder)
        self._socket, theirs = socket.socketpair()
        self._held.enter_context(self._socket).settimeout(ANSWER_SECONDS)
        self._answers = self._held.enter_context(self._socket.makefile("rb"))
        self._errors = Path(home, "stderr")
        with theirs, self._errors.open("wb") as errors:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.wandb_process", str(theirs.fileno())],
                env=environment | {"HOME": home, "TMPDIR": home, "WANDB_ERROR_REPORTING": "false"},
                cwd=home,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                # Out of reach of Ctrl-C, after which the last steps must still be sent.
                start_new_session=True,
            )
        self._held.callback(process.wait)
        self._held.callback(process.kill)

    def _ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            line = self._answers.readline()
        except TimeoutError:
            raise OutlastError(f"wandb gave no answer in {ANSWER_SECONDS:.0f} s") from None
        except ConnectionError:
            line = b""
        answer: dict[str, Any] = json.loads(line) if line else {"error": self._death()}
        if "error" in answer:
            raise OutlastError(" ".join(answer["error"].split())[:_LONGEST_ERROR])
        return answer

    def _death(self) -> str:
        how = ""
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_DYING_SECONDS)
            how = f" of signal {-status}" if status < 0 else f" with status {status}"
        last: Sequence[str] = ()
        with suppress(OSError), self._errors.open(errors="replace") as errors:
            last = deque(filter(str.strip, errors), maxlen=1)
        return redact(": ".join([f"wandb's process died{how}", *last]))
