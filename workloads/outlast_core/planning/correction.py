"""Corrects the time model's device by steps that were timed on the real one."""

from dataclasses import replace
from typing import NamedTuple

from outlast_core.planning.devices import Device
from outlast_core.planning.layout import Layout
from outlast_core.planning.step_time import forward_seconds, step_seconds
from outlast_core.planning.workload import Workload

# Most transfers are hidden, so only absurd links would explain an error as small as the model's.
MODEL_ERROR = 1.15
_SLOWEST_LINKS = 1e-3
_BISECTIONS = 16


class Correction(NamedTuple):
    """Real speeds, as shares of the assumed ones."""

    compute: float = 1.0
    node_links: float = 1.0
    network: float = 1.0

    def applied_to(self, device: Device) -> Device:
        speeds = {
            "sustained_share": device.sustained_share * self.compute,
            "memory_bandwidth": device.memory_bandwidth * self.compute,
            "link_bandwidth": device.link_bandwidth * self.node_links,
            "network_bandwidth": device.network_bandwidth * self.network,
        }
        return device.model_copy(update=speeds)

    def step_seconds(self, work: Workload, layout: Layout) -> float:
        return step_seconds(replace(work, device=self.applied_to(work.device)), layout)


def correction_from(
    work: Workload, layout: Layout, step: float, forward: float, earlier: Correction
) -> Correction:
    """`forward` is the part of a `step` that the slowest rank computed in its layers' forward
    passes. That gives the device's speed, and the links must explain the rest.
    """
    known = earlier._replace(compute=forward_seconds(work, layout) / forward)
    spans_nodes = work.nodes(layout) > 1

    def with_links(share: float) -> Correction:
        return known._replace(network=share) if spans_nodes else known._replace(node_links=share)

    def explains(share: float, seconds: float) -> bool:
        return with_links(share).step_seconds(work, layout) >= seconds

    slow, fast = _SLOWEST_LINKS, 1.0
    if explains(fast, step / MODEL_ERROR) or not explains(slow, step):
        return with_links(1.0)
    for _ in range(_BISECTIONS):
        middle = (slow * fast) ** 0.5
        slow, fast = (middle, fast) if explains(middle, step) else (slow, middle)
    return with_links(slow)
