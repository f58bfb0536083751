"""The nodes that a job can use."""

from dataclasses import dataclass

from outlast_core.planning.devices import Device

SILENCE_SECONDS = 10.0
"""A node that has sent nothing for this long is lost."""
GATHER_SECONDS = 30.0
"""How long after one node gets ready to wait for others that are on their way."""
# Time in which the supervisor itself stood still is not held against the nodes.
_LONGEST_TICK = 1.0


@dataclass
class Node:
    device: Device | None = None
    """Known once the node's workers are up."""
    leaving: bool = False
    silence: float = 0.0


class Roster:
    def __init__(self, count: int, minimum: int) -> None:
        self.count = count
        self.minimum = minimum
        self.nodes: dict[str, Node] = {}
        self.last_ready = 0.0

    def usable(self) -> list[str]:
        ready = [name for name, node in self.nodes.items() if node.device and not node.leaving]
        return ready[: self.count]

    def smallest_device(self) -> Device:
        devices = (self.nodes[name].device for name in self.usable())
        return min(filter(None, devices), key=lambda device: device.memory_bytes)

    def gathered(self, now: float, expect_all: bool) -> bool:
        """Whether to go ahead with the usable nodes, rather than change the layout twice."""
        if len(self.usable()) >= self.count or now - self.last_ready >= GATHER_SECONDS:
            return True
        return not expect_all and all(n.device or n.leaving for n in self.nodes.values())

    def fall_silent(self, seconds: float) -> list[str]:
        """Lets time pass, and returns the nodes that have been silent for too long."""
        for node in self.nodes.values():
            node.silence += min(seconds, _LONGEST_TICK)
        return [name for name, node in self.nodes.items() if node.silence > SILENCE_SECONDS]
