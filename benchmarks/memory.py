"""Measures a worker's memory on one GPU, beside the planner's figure and the dry run's.

    python benchmarks/memory.py

The GPU takes one rank's place in each layout. The other ranks are fake, so NCCL has no buffers.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from memory_plans import described, example_work

from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import fullest_stage, stage_bytes, tensor_bytes
from outlast_core.planning.workload import Workload
from outlast_train.dry_run.pretence import fake_world
from outlast_train.dry_run.step import dry_runs, enough_micro_batches, prepare_step

_WHOLE_7B = Layout(dp=16, tp=1, stage_layers=(30,), micro_batch_size=1)
_CUT_67B = Layout(
    dp=32, tp=2, stage_layers=(12,) * 7 + (11,), micro_batch_size=1, recompute="selective"
)
CASES = [
    ("7b", "pretrain", _WHOLE_7B, {}),
    ("7b", "pretrain", _WHOLE_7B, {"zero": 2, "micro_batch_size": 2, "recompute": "selective"}),
    ("7b", "pretrain", _WHOLE_7B, {"zero": 3, "micro_batch_size": 8, "recompute": "full"}),
    ("7b", "sft", _WHOLE_7B, {"tp": 2, "dp": 8, "micro_batch_size": 2}),
    ("7b", "dpo", _WHOLE_7B, {"tp": 2, "dp": 8}),
    ("67b", "pretrain", _CUT_67B, {}),
    ("67b", "pretrain", _CUT_67B, {"tp": 4, "dp": 16, "interleave": 2}),
]


def measure(work: Workload, layout: Layout, stage: int, gpu: int) -> tuple[int, int]:
    """The peak of the tensors, and all that the card has given out after two steps."""
    device = torch.device("cuda", gpu)
    torch.cuda.set_device(device)
    with fake_world(layout, stage, device):
        take_step = prepare_step(work, layout, device)
        for _ in range(2):
            take_step(enough_micro_batches(work, layout, stage))
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated(), total - free


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", type=int, default=0, help="its index; it needs 80 GB")
    gpu = parser.parse_args().gpu
    if gpu not in range(torch.cuda.device_count()):
        parser.error(f"--gpu: this machine has no GPU {gpu}")
    print("| Job | Layout | Tensors | Dry run | Planned | In all | Planned |")
    print("|---" * 7 + "|")
    for size, objective, base, changes in CASES:
        work, layout = example_work(size, objective), base.model_copy(update=changes)
        stage = fullest_stage(work, layout)
        (dry,) = dry_runs(work, layout, [stage])
        # A new process, so that the allocator starts empty.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tensors, in_all = pool.submit(measure, work, layout, stage, gpu).result()
        sizes = tensors, dry.peak_bytes, tensor_bytes(work, layout, stage)
        sizes += in_all, stage_bytes(work, layout, stage)
        cells = " | ".join(f"{each / 2**30:.1f} GiB" for each in sizes)
        print(f"| {size} {objective} | {described(layout)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
