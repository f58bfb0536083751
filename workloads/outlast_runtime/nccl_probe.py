"""Asks NCCL which network it takes on this node.

NCCL chooses for each process, whoever its peers are, and names its choice only in its debug log.
So the self-test's process starts a communicator of its own with that log on, and the ranks keep
the user's settings and log exactly as they are.
"""

import os
import re
import tempfile
import threading
from collections.abc import Callable

from outlast_core.policy.transports import OVER_SOCKETS

# The answer is only for show, so it must not cost a node its self-test.
_PATIENCE_SECONDS = 30.0
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_PROVIDER = re.compile(r"NET/OFI Selected provider is (\w+)", re.IGNORECASE)
# Amazon's plugin has had three names.
_LIBFABRIC = ("Libfabric", "AWS Libfabric", "OFI")


def probe_transport(start_communicator: Callable[[], object]) -> str | None:
    """Only for a process that has not used NCCL yet, and will not train."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as file:
        os.environ.update(
            NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=file.name
        )
        starter = threading.Thread(target=start_communicator, daemon=True)
        starter.start()
        starter.join(_PATIENCE_SECONDS)
        log = file.read()
    transport = transport_in(log)
    if transport is None or transport in OVER_SOCKETS:
        reasons = [line for line in log.splitlines() if "NET/" in line or "NCCL WARN" in line]
        print("NCCL found no fast network:", *reasons, sep="\n", flush=True)
    return transport


def transport_in(log: str) -> str | None:
    if not (network := _NETWORK.search(log)):
        return None
    if (name := network[1].strip()) not in _LIBFABRIC:
        return f"NCCL/{name}"
    # Without an EFA device, Libfabric may itself fall back to sockets.
    provider = _PROVIDER.search(log)
    detailed = f"NCCL/Libfabric/{provider[1]}" if provider else ""
    return detailed if detailed in OVER_SOCKETS else "NCCL/Libfabric"
