"""Tokens per second of Outlast's engine beside the `transformers` Trainer, on one device.

Both train the same shape on the same rows of Python's own source, with AdamW and clipping, and each
run has a process to itself. Each side first finds its best micro-batch size; then they take turns.
A run's figure is its median step after the first, and a side's figure is its median run.
"""

import argparse
import multiprocessing
import os
import re
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from outlast_api.model_spec import PRESETS, ModelSpec
from outlast_api.training_spec import Optimizer, Schedule
from outlast_core.attempt import Attempt, Milestone, SnapshotPiece, StepResult, Vitals, Wishes
from outlast_core.data.batch import Batch
from outlast_core.data.prepared import PreparedData
from outlast_core.planning.devices import detected_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import peak_bytes
from outlast_core.planning.resolved import ResolvedJob, ResolvedTraining
from outlast_core.planning.step_time import step_seconds
from outlast_core.planning.workload import Workload
from outlast_core.weights.config import config_of
from outlast_train.engine.loop import train
from outlast_train.parallel.groups import join_world

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class Finished(Exception):
    """Spares a run its last snapshot."""


@dataclass
class Trial:
    """One run. It is also the engine's batches and its host."""

    job: ResolvedJob
    rows: NDArray[np.int64]
    micro_batch_size: int
    threads: int
    clock: str
    gpu: int | None
    folder: Path = Path()
    step_ends: list[float] = field(default_factory=list)
    validation_rows: int = 0
    vitals: Vitals = field(default_factory=Vitals)

    @property
    def layout(self) -> Layout:
        layers = (self.job.model.layers,)
        return Layout(dp=1, tp=1, stage_layers=layers, micro_batch_size=self.micro_batch_size)

    def training(self, step: int, rows: range) -> Batch:
        ids = (step - 1) * self.job.training.global_batch_size + np.array(rows)
        tokens, targets = self.rows[ids, :-1], self.rows[ids, 1:]
        zeros = np.zeros_like(tokens)
        weights = np.ones(tokens.shape, np.float32)
        return Batch(tokens, targets, weights, zeros + np.arange(tokens.shape[1]), zeros, ids)

    def validation(self, rows: range) -> Batch:
        return self.training(1, rows)

    def reached(self, milestone: Milestone) -> None:
        """Only steps are timed."""

    def wishes(self) -> Wishes:
        return Wishes()

    def step_done(self, result: StepResult | None = None) -> None:
        if self.gpu is not None:
            torch.cuda.synchronize()
        self.step_ends.append(CLOCKS[self.clock]())
        if len(self.step_ends) == self.job.training.steps:
            raise Finished

    def snapshot_path(self, last: bool) -> Path:
        return self.folder / "snapshot"

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        """No snapshot is taken."""


def outlast(trial: Trial) -> None:
    device = join_world(dist.HashStore(), 0, 1, trial.gpu)
    attempt = Attempt(job=trial.job, output=str(trial.folder), layout=trial.layout)
    try:
        train(attempt, trial, device, trial)
    finally:
        dist.destroy_process_group()


def trainer(trial: Trial, compiled: bool = False) -> None:
    import transformers

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            trial.step_done()

    training, optimizer = trial.job.training, trial.job.training.optimizer
    shape = config_of(trial.job.model, trial.job.data.sequence_length)
    config = transformers.LlamaConfig.from_dict(shape | {"use_cache": False})
    with torch.device("cpu" if trial.gpu is None else trial.gpu):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    arguments = transformers.TrainingArguments(
        output_dir=str(trial.folder),
        use_cpu=trial.gpu is None,
        torch_compile=compiled,
        bf16=training.precision == "bf16",
        optim="adamw_torch_fused",
        max_steps=training.steps,
        per_device_train_batch_size=trial.micro_batch_size,
        gradient_accumulation_steps=training.global_batch_size // trial.micro_batch_size,
        learning_rate=training.learning_rate,
        lr_scheduler_type="constant",
        adam_beta2=optimizer.beta2,
        weight_decay=optimizer.weight_decay,
        max_grad_norm=optimizer.gradient_clip,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.from_numpy(trial.rows[:, :-1])]
    loop = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Timer()])
    loop.remove_callback(transformers.PrinterCallback)
    loop.train()


Side = Callable[[Trial], None]


class Figures(NamedTuple):
    tokens_per_second: float
    micro_batch_size: int
    remarks: str = ""


def measured(side: Side, trial: Trial) -> Figures:
    torch.set_num_threads(trial.threads)
    try:
        with tempfile.TemporaryDirectory() as folder, suppress(Finished):
            trial.folder = Path(folder)
            side(trial)
    except torch.OutOfMemoryError:
        return Figures(0, trial.micro_batch_size, ", out of memory")
    tokens = trial.job.training.global_batch_size * trial.job.data.sequence_length
    seconds = float(np.median(np.diff(trial.step_ends)))
    remarks = "" if trial.gpu is None else use_of_gpu(trial, seconds, planned=side is outlast)
    return Figures(tokens / seconds, trial.micro_batch_size, remarks)


def use_of_gpu(trial: Trial, seconds: float, planned: bool) -> str:
    job, card = trial.job, torch.cuda.get_device_properties()
    sizes = job.data.sequence_length, job.training.global_batch_size
    gpu = detected_gpu(card.name, card.total_memory)
    work = Workload(job.model, *sizes, job.training.precision, gpu, 1)
    free, total = torch.cuda.mem_get_info()
    least_seconds = work.model_flops / work.peak_flops
    text = f", MFU {least_seconds / seconds:.1%}, {(total - free) / 2**30:.1f} GiB"
    if planned:
        mfu = least_seconds / step_seconds(work, trial.layout)
        text += f"; planned {mfu:.1%}, {peak_bytes(work, trial.layout) / 2**30:.1f} GiB"
    return text


def source_rows(vocab_size: int, count: int, length: int) -> NDArray[np.int64]:
    """The standard library's words and signs, each numbered by its rank in frequency."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(rb"\w+|\s+|.", b"".join(file.read_bytes() for file in files))
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    ids = np.minimum([ranks[word] for word in words], vocab_size - 1)
    starts = np.random.default_rng(0).integers(len(ids) - length, size=(count, 1))
    return np.asarray(ids[starts + np.arange(length + 1)], np.int64)


def make_job(preset: Any, vocab_size: int, precision: Any, options: Any) -> ResolvedJob:
    training = ResolvedTraining(
        steps=1 + options.steps,
        global_batch_size=options.batch,
        learning_rate=3e-4,
        warmup_steps=0,
        schedule=Schedule(type="constant"),
        optimizer=Optimizer(),
        precision=precision,
        seed=0,
        validation_every=1,
        validation_samples=1,
    )
    model = ModelSpec(preset=preset).architecture()
    changes = {"vocab_size": vocab_size, "layers": options.layers or model.layers}
    model = model.model_copy(update=changes)
    data = PreparedData.model_construct(sequence_length=options.length)
    return ResolvedJob(model=model, data=data, training=training)


def compare(job: ResolvedJob, options: Any, processes: ProcessPoolExecutor) -> str:
    rows = source_rows(job.model.vocab_size, job.training.steps * options.batch, options.length)

    def measure(side: Side, size: int) -> Figures:
        trial = Trial(job, rows, size, options.threads, options.clock, options.gpu)
        return processes.submit(measured, side, trial).result()

    def best_size(side: Side) -> int:
        sizes = options.micro_batches
        return int(sizes[0]) if len(sizes) == 1 else max(measure(side, size) for size in sizes)[1]

    sides = outlast, partial(trainer, compiled=options.compile_peer)
    best = list(map(best_size, sides))
    turns = [list(map(measure, sides, best, strict=True)) for _ in range(options.repeats)]
    ours, theirs = (sorted(runs)[len(runs) // 2] for runs in zip(*turns, strict=True))
    ratios = [first.tokens_per_second / second.tokens_per_second for first, second in turns]
    cells = ["{:,.0f} ({}){}".format(*figures) for figures in (ours, theirs)]
    ratio = ours.tokens_per_second / theirs.tokens_per_second
    return " | ".join([*cells, f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["tiny", "small"])
    parser.add_argument("--vocabularies", nargs="+", type=int, default=[512, 102_400])
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"])
    parser.add_argument("--layers", type=int, help="in place of the preset's")
    parser.add_argument("--gpu", type=int, help="its index; by default the CPU trains")
    parser.add_argument("--compile-peer", action="store_true", help="with torch.compile")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--batch", type=int, default=8, help="rows in a step")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.set_defaults(precisions=["fp32", "bf16"])
    options = parser.parse_args()
    if any(options.batch % size for size in options.micro_batches):
        parser.error("each of --micro-batches must divide --batch")
    return options


def main() -> None:
    options = parse_options()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    forks = multiprocessing.get_context("forkserver")
    # The peer's imports may start CUDA, which would then be of no use in a fork.
    peer = ["transformers.trainer"] if options.gpu is None else []
    forks.set_forkserver_preload(["outlast_train.engine.loop", *peer])
    print(
        f"torch {torch.__version__}, {options.threads} threads, {options.clock} clock, "
        f"{options.batch} rows of {options.length} tokens in a step\n\n"
        "| Preset | Vocabulary | Precision | Outlast, tokens/s (micro-batch) "
        "| Trainer, tokens/s (micro-batch) | Ratio (range) |\n|---|---|---|---|---|---|"
    )
    with ProcessPoolExecutor(1, forks, max_tasks_per_child=1) as processes:
        for case in product(options.presets, options.vocabularies, options.precisions):
            figures = compare(make_job(*case, options), options, processes)
            print("| {} | {:,} | {} | {} |".format(*case, figures), flush=True)


if __name__ == "__main__":
    main()
