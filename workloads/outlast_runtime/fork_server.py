"""Runs each attempt in a forked child, so that a hang and a crash have the same cure: a kill.

This process has imported torch and the engine, so a child starts at once. It must stay safe to
fork: one thread, no tensor work and no CUDA.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections import deque
from multiprocessing.connection import Connection, wait

from outlast_core.machine import kills_for_memory
from outlast_runtime import messages
from outlast_runtime.log_relay import print_to_agent
from outlast_runtime.messages import Abort, Examine, Fork, decode, encode
from outlast_runtime.rank import run_rank, run_self_test
from outlast_runtime.worker_settings import WorkerSettings

_STACK_SECONDS = 1.0
_KILLS_READ_SECONDS = 5.0


class Child:
    def __init__(self, order: Fork | Examine, settings: WorkerSettings, agent: Connection) -> None:
        self.order = order
        self.pipe, theirs = multiprocessing.Pipe()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115
        # A GPU's layout has no say in how much of the host's memory is used.
        self._may_starve = settings.gpu_index is None
        self._kills = deque([(time.monotonic(), kills_for_memory())], maxlen=2)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                # Or neither the agent nor the child would notice this server's death.
                agent.close()
                self.pipe.close()
                # It needs no lock of the interpreter's, and then lets the signal end the process.
                faulthandler.register(signal.SIGUSR1, self._stack, chain=True)
                if isinstance(order, Fork):
                    print_to_agent(settings.log_socket, order.start.number, order.rank)
                    run_rank(order, settings, theirs)
                else:
                    print_to_agent(settings.log_socket)
                    run_self_test(order, settings, theirs)
                os._exit(0)
            finally:
                os._exit(1)
        theirs.close()

    def note_alive(self) -> None:
        """So that the kernel's earlier kills, of any process, are not taken for this one's."""
        if time.monotonic() - self._kills[-1][0] >= _KILLS_READ_SECONDS:
            self._kills.append((time.monotonic(), kills_for_memory()))

    def stack(self) -> str:
        """Ends the child."""
        os.kill(self.pid, signal.SIGUSR1)
        os.kill(self.pid, signal.SIGCONT)
        deadline = time.monotonic() + _STACK_SECONDS
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.pipe.recv_bytes()
        self._stack.seek(0)
        return self._stack.read().decode(errors="replace")

    def kill(self) -> int:
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.pipe.close()
        self._stack.close()
        return status

    def bury(self) -> messages.Message:
        """For a child that has ended by itself."""
        order, status = self.order, self.kill()
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        if isinstance(order, Examine):
            # The agent takes the first answer, so this one counts only if there was none.
            return messages.Examined(number=order.number, problem=f"its test {how}")
        starved = status == -signal.SIGKILL and kills_for_memory() > self._kills[0][1]
        return messages.RankFailed(
            attempt=order.start.number,
            rank=order.rank,
            cause="memory" if starved and self._may_starve else "crash",
            message="the kernel killed it for lack of memory" if starved else how,
        )


def serve(settings: WorkerSettings, agent: Connection) -> None:
    """Relays between the agent and the child, until the agent or the Ray worker is gone."""
    child: Child | None = None
    lifeline = sys.stdin.fileno()
    while lifeline not in (ready := wait([agent, lifeline, *([child.pipe] if child else [])])):
        if child and child.pipe in ready:
            try:
                data = child.pipe.recv_bytes()
                child.note_alive()
            except EOFError, OSError:
                data, child = encode(child.bury()), None
            agent.send_bytes(data)
        else:
            child = _obey(agent.recv_bytes(), child, settings, agent)


def _obey(
    data: bytes, child: Child | None, settings: WorkerSettings, agent: Connection
) -> Child | None:
    message = decode(data)
    if isinstance(message, Fork | Examine):
        if child:
            child.kill()
        child = Child(message, settings, agent)
        if isinstance(message, Fork):
            forked = messages.Forked(attempt=message.start.number, rank=message.rank, pid=child.pid)
            agent.send_bytes(encode(forked))
    elif child and isinstance(child.order, Fork):
        if isinstance(message, Abort):
            if (rank := child.order.rank) == message.stack_of:
                agent.send_bytes(encode(messages.Stack(rank=rank, text=child.stack())))
            child.kill()
            return None
        with contextlib.suppress(ConnectionError):
            child.pipe.send_bytes(data)
    return child


def main() -> None:
    settings = WorkerSettings.model_validate_json(os.environ[WorkerSettings.VARIABLE])
    print_to_agent(settings.log_socket)
    faulthandler.enable()
    messages.prepare()
    # So that a child's garbage collector does not copy every page of the imports.
    gc.freeze()
    link = socket.socket(socket.AF_UNIX)
    link.connect(str(settings.agent_socket))
    agent = Connection(link.detach())
    gpu_index = settings.gpu_index or 0
    up = messages.WorkerUp(device=settings.device, gpu_index=gpu_index, pid=os.getpid())
    with contextlib.suppress(EOFError, ConnectionError):
        agent.send_bytes(encode(up))
        serve(settings, agent)
    # The child goes too: this process leads a session of its own.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
