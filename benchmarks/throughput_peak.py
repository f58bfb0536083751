"""What a step's FLOPs are, and how many the machine can do."""

import torch
from throughput_trial import CLOCKS, Trial

from outlast_core.planning.devices import Device, cpu_device, detected_gpu
from outlast_core.planning.memory import peak_bytes
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.step_time import step_seconds
from outlast_core.planning.workload import Workload

FORMULA = (
    "FLOPs of a token = 6 * (parameters of the layers and the head) "
    "+ 12 * layers * heads * head size * row length"
)
_CPU_SIDES, _GPU_SIDES = (512, 1024, 2048), (4096, 8192)
_SECONDS_FOR_A_SHAPE = 0.5
_GPU_PRODUCTS_AT_ONCE = 20


def flops_per_token(job: ResolvedJob) -> float:
    work = _workload(job, cpu_device(0))
    return work.model_flops / (work.global_batch_size * work.sequence_length)


def measured_peak(precision: str, threads: int, clock: str, gpu: int | None) -> float:
    """FLOP/s of the fastest square product. fp32 can stand in for bf16, and on many CPUs wins."""
    torch.set_num_threads(threads)
    device = torch.device("cpu" if gpu is None else gpu)
    dtypes = [torch.float32, torch.bfloat16] if precision == "bf16" else [torch.float32]
    return max(
        _fastest_product(torch.randn(side, side, dtype=dtype, device=device), clock)
        for dtype in dtypes
        for side in (_CPU_SIDES if gpu is None else _GPU_SIDES)
    )


def use_of_gpu(trial: Trial, seconds: float, planned: bool) -> str:
    card = torch.cuda.get_device_properties()
    work = _workload(trial.job, detected_gpu(card.name, card.total_memory))
    free, total = torch.cuda.mem_get_info()
    least_seconds = work.model_flops / work.peak_flops
    text = f"MFU {least_seconds / seconds:.1%}, {(total - free) / 2**30:.1f} GiB"
    if planned:
        mfu = least_seconds / step_seconds(work, trial.layout)
        text += f"; planned {mfu:.1%}, {peak_bytes(work, trial.layout) / 2**30:.1f} GiB"
    return text


def _workload(job: ResolvedJob, device: Device) -> Workload:
    sizes = job.data.sequence_length, job.training.global_batch_size
    return Workload(job.model, *sizes, job.training.precision, device, 1)


def _fastest_product(matrix: torch.Tensor, clock: str) -> float:
    other, result = matrix.clone(), torch.zeros_like(matrix)
    products = _GPU_PRODUCTS_AT_ONCE if matrix.is_cuda else 1
    times: list[float] = []
    while sum(times) < _SECONDS_FOR_A_SHAPE:
        began = CLOCKS[clock]()
        for _ in range(products):
            torch.mm(matrix, other.T, out=result)
        if matrix.is_cuda:
            torch.cuda.synchronize(matrix.device)
        times.append(CLOCKS[clock]() - began)
    return products * 2 * len(matrix) ** 3 / min(times)
