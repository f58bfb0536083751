"""What an attempt's collectives go through between nodes."""

from collections import Counter
from collections.abc import Mapping

from outlast_core.policy.actions import Outbox

OVER_SOCKETS = ("NCCL/Socket", "NCCL/Libfabric/tcp", "NCCL/Libfabric/sockets")
_NODES_NAMED = 3


class Transports:
    def __init__(self, outbox: Outbox) -> None:
        self.in_use: str | None = None
        self._outbox = outbox

    def launched(self, chosen: Mapping[str, str | None], on_cpu: bool) -> None:
        """`chosen` has each node of the attempt, with the network that NCCL takes there."""
        before = self.in_use
        self.in_use = "gloo" if on_cpu else _worst(chosen)
        if self.in_use in OVER_SOCKETS and self.in_use != before:
            slow = [node for node, name in chosen.items() if name in OVER_SOCKETS]
            named = ", ".join(slow[:_NODES_NAMED]) + ", ..." * (len(slow) > _NODES_NAMED)
            self._outbox.warn(
                "SlowTransport",
                f"NCCL uses TCP sockets on {len(slow)} of {len(chosen)} nodes ({named}), which is "
                "far slower than RDMA. If they have InfiniBand, RoCE or EFA, give the workers its "
                "devices; a node's log says what NCCL found.",
            )


def _worst(chosen: Mapping[str, str | None]) -> str | None:
    """Sockets, or else the odd one out. A single node uses no network."""
    counts = Counter(filter(None, chosen.values()) if len(chosen) > 1 else ())
    return min(counts, key=lambda name: (name not in OVER_SOCKETS, counts[name]), default=None)
