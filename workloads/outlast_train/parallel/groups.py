"""A rank's process groups."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from outlast_core.planning.layout import Layout
from outlast_train.parallel.pieces import Place
from outlast_train.parallel.waiting import waiting

# Lost nodes are found by heartbeat. This ends only a hang among live ones, and must outlast the
# slowest rank's load of a checkpoint.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Groups:
    """None stands for a group of one."""

    place: Place
    stages: dist.ProcessGroup | None
    replicas: dist.ProcessGroup | None
    peers: dist.ProcessGroup | None


def join_world(store: dist.Store, rank: int, size: int, gpu: int | None) -> torch.device:
    """Forms the default process group, and returns this rank's device."""
    device = None if gpu is None else torch.device("cuda", gpu)
    if device:
        torch.cuda.set_device(device)
        # Otherwise a matrix product could take the whole GPU from the collective beside it.
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    dist.init_process_group(
        "nccl" if device else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=COLLECTIVE_TIMEOUT,
        device_id=device,
    )
    return device or torch.device("cpu")


def form_groups(layout: Layout, device: torch.device) -> Groups:
    ranks = torch.arange(layout.world_size).view(layout.pp, layout.dp, layout.tp)

    def along(dim: int) -> dist.ProcessGroup | None:
        size = ranks.shape[dim]
        if size == 1:
            return None
        if size == layout.world_size:
            return dist.group.WORLD
        members = ranks.movedim(dim, -1).reshape(-1, size).tolist()
        group, _all = dist.new_subgroups_by_enumeration(members, COLLECTIVE_TIMEOUT)
        return cast(dist.ProcessGroup, group)

    groups = Groups(Place.of(dist.get_rank(), layout), along(0), along(1), along(2))
    if groups.stages is not None:
        # NCCL needs all members in a group's first operation, and a send involves only two.
        with waiting():
            dist.all_reduce(torch.zeros(1, device=device), group=groups.stages)
    return groups
