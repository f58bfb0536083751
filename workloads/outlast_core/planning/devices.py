"""What the planner knows of a worker's hardware."""

import re

from outlast_api.errors import InputError
from outlast_api.schema import Record

DEFAULT_GPU = "h100-80gb"


class Device(Record):
    """One worker's device. Bandwidths are in bytes a second, and those of links one way."""

    name: str
    memory_bytes: int
    peak_flops: float
    """Of dense bf16 matrix products."""
    fp32_flops: float
    sustained_share: float
    """The share of its peak that a long run of large products reaches, within its power limit."""
    memory_bandwidth: float
    link_bandwidth: float
    """To another worker of the same node."""
    network_bandwidth: float
    """To other nodes, for each worker."""
    hidden_share: float
    """The share of a transfer's time that is saved if it runs beside matrix products."""
    host_memory_bytes: int | None = None
    """A GPU's share of its node's memory, where that is known."""

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


# Memory in MiB; bf16 and fp32 TFLOP/s; the sustained share; memory, NVLink and network GB/s.
# The network is that of the usual eight-GPU server, with one adapter for each GPU.
_GPUS = {
    "a100-40gb": (40_960, 312, 19.5, 0.8, 1555, 300, 25),
    "a100-80gb": (81_920, 312, 19.5, 0.8, 2039, 300, 25),
    "h100-80gb": (81_559, 989, 67, 0.72, 3350, 450, 50),
    "h200": (143_771, 989, 67, 0.72, 4800, 450, 50),
    "b200": (183_359, 2250, 75, 0.65, 8000, 900, 50),
}
# Taken for a card that is not listed: a mid-range one on PCIe, where TP is dear.
_OTHER_GPU = (0, 150, 30, 0.7, 800, 25, 12.5)
_CPU = (0, 0.1, 0.1, 0.75, 10, 2, 1)
GPU_NAMES = tuple(_GPUS)
# NCCL's kernels take some of a GPU's cores. On a CPU a transfer takes the very cores that compute.
_GPU_HIDDEN_SHARE = 0.8

_FAMILIES = {
    r"\bG?B[23]00\b": "b200",
    r"\bG?H200\b": "h200",
    r"\bH[18]00\b": "h100-80gb",
    r"\bA[18]00\b.*40GB": "a100-40gb",
    r"\bA[18]00\b": "a100-80gb",
}


def known_gpu(name: str) -> Device:
    if name.lower() not in _GPUS:
        raise InputError(f"unknown GPU {name!r}; expected one of {', '.join(GPU_NAMES)}")
    return _device(name.lower(), _GPUS[name.lower()])


def detected_gpu(
    product_name: str, memory_bytes: int, host_memory_bytes: int | None = None
) -> Device:
    """The GPU that nvidia-smi calls `product_name`, with the memory that it really has."""
    upper = product_name.upper()
    families = (_GPUS[name] for pattern, name in _FAMILIES.items() if re.search(pattern, upper))
    device = _device(product_name, next(families, _OTHER_GPU))
    if "PCIE" in upper:
        link = _device(product_name, _OTHER_GPU).link_bandwidth
        device = device.model_copy(update={"link_bandwidth": link})
    sizes = {"memory_bytes": memory_bytes, "host_memory_bytes": host_memory_bytes}
    return device.model_copy(update=sizes)


def cpu_device(memory_bytes: int) -> Device:
    """A worker with this share of its host's memory. The speeds are those of a core or two."""
    return _device("cpu", _CPU).model_copy(update={"memory_bytes": memory_bytes})


def _device(name: str, figures: tuple[float, ...]) -> Device:
    mebibytes, bf16, fp32, sustained, memory, link, network = figures
    return Device(
        name=name,
        memory_bytes=int(mebibytes * 2**20),
        peak_flops=bf16 * 1e12,
        fp32_flops=fp32 * 1e12,
        sustained_share=sustained,
        memory_bandwidth=memory * 1e9,
        link_bandwidth=link * 1e9,
        network_bandwidth=network * 1e9,
        hidden_share=0 if name == "cpu" else _GPU_HIDDEN_SHARE,
    )
