"""Runs tasks on a Ray cluster, which runs those of a lost node again."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from outlast_api.errors import InputError, OutlastError

_RETRIES = 10
_MOST_PENDING = 10_000
_CONNECT_SECONDS = 10


class RayWorkers:
    local_cores = None

    def __init__(self, address: str) -> None:
        if address != "auto" and _reach(address).is_loopback:
            # Otherwise Ray swaps loopback for the machine's outside address, and listens there.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Only now, as it reads those variables.
        import ray

        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"--ray: cannot join {address}: {error}") from None
        self._ray: Any = ray
        self._remote = self._ray.remote(max_retries=_RETRIES, scheduling_strategy="SPREAD")(_call)

    def run[T](self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        waiting, numbers = enumerate(tasks), dict[Any, int]()
        while True:
            for number, task in islice(waiting, _MOST_PENDING - len(numbers)):
                numbers[self._remote.remote(task)] = number
            if not numbers:
                return
            done, _ = self._ray.wait(list(numbers), num_returns=len(numbers) // 100 + 1)
            for reference in done:
                yield numbers.pop(reference), self._result(reference)

    def _result(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, OutlastError):
                raise error.cause from None
            raise
        except self._ray.exceptions.RayError as error:
            raise OutlastError(f"Ray gave up on a task; run again to go on. {error}") from None

    def close(self) -> None:
        self._ray.shutdown()


def _call[T](task: Callable[[], T]) -> T:
    # A task has one core.
    os.environ["RAYON_NUM_THREADS"] = "1"
    return task()


def _reach(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        raise InputError(f"--ray: expected HOST:PORT of a Ray head, or auto, not {address!r:.80}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as link:
            return ipaddress.ip_address(link.getpeername()[0])
    except OSError as error:
        raise InputError(f"--ray: nothing answers at {address}: {error}") from None
