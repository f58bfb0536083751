"""The nodes that a job can use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from outlast_core.planning.devices import Device
from outlast_core.policy.actions import Examine, Outbox
from outlast_core.policy.quarantine import Records
from outlast_core.policy.topology import Location, Topology

GATHER_SECONDS = 30.0
"""How long after one node gets ready to wait for others that are on their way."""


@dataclass
class Node:
    machine: str
    device: Device | None = None
    """Known while the node's workers are up, and have passed their self-test."""
    trusted_at: float = 0.0
    """Until then it is used only if the job cannot do without it."""
    awaited: bool = False
    """It takes its self-test between two attempts, and the next one waits for that."""
    leaving: bool = False
    transport: str | None = None
    """The network that NCCL takes there."""


class Roster:
    def __init__(self, count: int, minimum: int, outbox: Outbox) -> None:
        self.count = count
        self.minimum = minimum
        self.nodes: dict[str, Node] = {}
        self.records = Records(outbox)
        self.topology = Topology()
        self.last_device: Device | None = None
        self.last_ready = self.last_change = -math.inf
        self._outbox = outbox

    def ready(self, name: str, device: Device, now: float) -> None:
        node = self.nodes[name]
        node.device, node.awaited = device, False
        node.trusted_at = now + self.records.take_hold(node.machine)
        self.last_ready, self.last_device = now, device

    def examine(self, names: Iterable[str], awaited: bool) -> None:
        for name in names:
            self.nodes[name].device, self.nodes[name].awaited = None, awaited
            self._outbox.add(Examine(name))

    def lift_quarantines(self, now: float, waiting_since: float) -> None:
        for machine in self.records.lift(now, waiting_since):
            self.examine([n for n in self.nodes if self.nodes[n].machine == machine], False)

    def stays(self, name: str) -> bool:
        node = self.nodes[name]
        return not node.leaving and node.machine not in self.records.quarantined

    def places(self, names: Iterable[str]) -> dict[str, Location]:
        return {name: self.topology.place_of(self.nodes[name].machine) for name in names}

    def all_placed(self, names: Iterable[str]) -> bool:
        return all(self.topology.knows(self.nodes[name].machine) for name in names)

    def usable(self, trusted_at: float = math.inf) -> list[str]:
        """Spares included."""
        ready = (name for name, n in self.nodes.items() if n.device and n.trusted_at <= trusted_at)
        return [name for name in ready if self.stays(name)]

    def smallest_device(self, names: Iterable[str]) -> Device:
        devices = [device for name in names if (device := self.nodes[name].device)]
        smallest = min(devices, key=lambda device: device.memory_bytes)
        host = min(filter(None, (device.host_memory_bytes for device in devices)), default=None)
        if host == smallest.host_memory_bytes:
            return smallest
        return smallest.model_copy(update={"host_memory_bytes": host})

    def gathered(self, now: float, expect_all: bool) -> bool:
        """Whether to go ahead with the usable nodes, rather than change the layout twice."""
        if len(self.usable()) >= self.count or now - self.last_ready >= GATHER_SECONDS:
            return True
        return not expect_all and all(self.nodes[n].device for n in self.nodes if self.stays(n))
