"""What snapshots need of a GPU node's own memory. On a CPU, memory.py counts them."""

from typing import Any, NamedTuple

from outlast_api.pod_spec import CONTAINER, PodTemplate
from outlast_core.planning.layout import Layout
from outlast_core.planning.workload import Workload

STATE_BYTES_PER_PARAMETER = 12
"""A master weight and two moments, in fp32."""

# A node's own snapshot, and the next.
_LEAST_SHARES = 2
# Also one that is being uploaded, and two of a partner's where there is one.
_WANTED_SHARES, _WANTED_SHARES_ALONE = 5, 3
_PROCESS_BYTES = 4 * 2**30
_SNAPSHOT_VOLUME = "outlast-shm"


class PodMemory(NamedTuple):
    """What a worker's template says, in bytes."""

    request: int | None
    limit: int | None
    """The container's, or that of the snapshots' volume if it is lower."""


def share_bytes(work: Workload, layout: Layout) -> int:
    """The fullest node's part of one snapshot."""
    workers = min(work.workers_per_node, layout.world_size)
    most = min(workers * work.most_parameters(layout) / layout.dp, work.model.parameters)
    return int(STATE_BYTES_PER_PARAMETER * most)


def least_host_bytes(work: Workload, layout: Layout) -> int:
    return _LEAST_SHARES * share_bytes(work, layout)


def wanted_host_bytes(work: Workload, layout: Layout) -> int:
    """With which a node takes every snapshot and every copy, beside its processes."""
    shares = _WANTED_SHARES if work.nodes(layout) > 1 else _WANTED_SHARES_ALONE
    return shares * share_bytes(work, layout) + _PROCESS_BYTES * work.workers_per_node


def fits_host(work: Workload, layout: Layout) -> bool:
    each = work.device.host_memory_bytes
    return each is None or least_host_bytes(work, layout) <= each * work.workers_per_node


def pod_memory(worker: PodTemplate) -> PodMemory:
    def named(key: str, name: str) -> Any:
        return next((item for item in worker.spec.get(key, []) if item["name"] == name), None)

    container, volume = named("containers", CONTAINER), named("volumes", _SNAPSHOT_VOLUME)
    limit = _bytes_at(container, "resources", "limits", "memory")
    request = _bytes_at(container, "resources", "requests", "memory") or limit
    limits = limit, _bytes_at(volume, "emptyDir", "sizeLimit")
    return PodMemory(request, min(filter(None, limits), default=None))


def _bytes_at(tree: Any, *keys: str) -> int | None:
    """None also for what is no quantity, which Kubernetes refuses by name."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    if tree is None:
        return None
    # Here, since the library takes a third of a second to load.
    from kubernetes.utils import parse_quantity

    try:
        size = int(float(parse_quantity(tree)))
    except ValueError, ArithmeticError:
        return None
    return size if size > 0 else None
