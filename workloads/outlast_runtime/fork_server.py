"""Runs each attempt in a forked child, so that a hang and a crash have the same cure: a kill.

This process has imported torch and the engine, so a child starts at once. It must stay safe to
fork: one thread, no tensor work and no CUDA.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection, wait

from outlast_runtime.messages import Abort, Fork, RankFailed, Ready, decode, encode
from outlast_runtime.rank import run_rank
from outlast_runtime.worker_settings import WorkerSettings


class Child:
    def __init__(self, order: Fork, settings: WorkerSettings, agent: Connection) -> None:
        self._order = order
        self.pipe, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            # Or neither the agent nor the child would notice this server's death.
            agent.close()
            self.pipe.close()
            try:
                run_rank(order, settings, theirs)
            finally:
                os._exit(1)
        theirs.close()

    def kill(self) -> RankFailed:
        """Returns the failure to report if the child had died by itself."""
        os.kill(self._pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self.pipe.close()
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        if status == -signal.SIGKILL:
            how += ", as a process does when memory runs out"
        order = self._order
        return RankFailed(attempt=order.start.number, rank=order.rank, cause="crash", message=how)


def serve(settings: WorkerSettings, agent: Connection) -> None:
    """Relays between the agent and the child, until the agent or the Ray worker is gone."""
    child: Child | None = None
    lifeline = sys.stdin.fileno()
    while lifeline not in (ready := wait([agent, lifeline, *([child.pipe] if child else [])])):
        if child and child.pipe in ready:
            try:
                data = child.pipe.recv_bytes()
            except (EOFError, OSError):
                data, child = encode(child.kill()), None
            agent.send_bytes(data)
            continue
        data = agent.recv_bytes()
        message = decode(data)
        if isinstance(message, Fork | Abort):
            if child:
                child.kill()
            child = Child(message, settings, agent) if isinstance(message, Fork) else None
        elif child:
            with contextlib.suppress(BrokenPipeError):
                child.pipe.send_bytes(data)


def main() -> None:
    settings = WorkerSettings.model_validate_json(os.environ[WorkerSettings.VARIABLE])
    # So that a child's garbage collector does not copy every page of the imports.
    gc.freeze()
    link = socket.socket(socket.AF_UNIX)
    link.connect(str(settings.agent_socket))
    agent = Connection(link.detach())
    agent.send_bytes(encode(Ready(device=settings.device, gpu_index=settings.gpu_index or 0)))
    with contextlib.suppress(EOFError, ConnectionError):
        serve(settings, agent)
    # The child goes too: this process leads a session of its own.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
