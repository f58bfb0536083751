"""Times the process group that is about to train, for `outlast accept`."""

import os
import time
from statistics import median
from typing import cast

import torch
import torch.distributed as dist

from outlast_api.launch import variable
from outlast_core.attempt import Attempt, Vitals
from outlast_core.output.link import MEASURE_LINK, LinkSpeed, write_link_speed
from outlast_core.planning.devices import Device
from outlast_train.engine.vitals import excused
from outlast_train.parallel.collectives import all_gather

# Large enough that latency does not count.
_BYTES = {"cuda": 2**30, "cpu": 2**24}
_WARM_UPS, _ROUNDS = 2, 7


def measure_link_if_asked(attempt: Attempt, vitals: Vitals, at: torch.device, kind: Device) -> None:
    """Every rank calls this. A recovery never waits for it."""
    if not os.environ.get(MEASURE_LINK) or attempt.snapshot or attempt.checkpoint:
        return
    bandwidth = _bus_bandwidth(at, vitals)
    if at.type == "cuda":
        torch.cuda.empty_cache()
    if dist.get_rank() == 0:
        node = os.environ[variable("node")]
        speed = LinkSpeed(bytes_per_second=bandwidth, device=kind, first_node=node)
        with excused(vitals):
            write_link_speed(attempt.output, speed)


def _bus_bandwidth(device: torch.device, vitals: Vitals) -> float:
    """As nccl-tests counts it. An all-reduce's would overstate the network's on a few nodes."""
    ranks = dist.get_world_size()
    own = torch.zeros(_BYTES[device.type] // ranks // 16 * 16, dtype=torch.uint8, device=device)
    gathered = own.new_empty(ranks * len(own))
    seconds = []
    for _ in range(_WARM_UPS + _ROUNDS):
        began = time.perf_counter()
        all_gather(gathered, own, cast(dist.ProcessGroup, dist.group.WORLD))
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - began)
        vitals.ticks += 1
    return (ranks - 1) * own.nbytes / median(seconds[_WARM_UPS:])
