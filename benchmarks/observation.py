"""What metrics and history cost, as a share of a step.

Two runs differ by more than 1% from noise alone. So each added piece of work is timed where it
happens, in a real run on one device, and its figure is that of the median step. The head's figures
are CPU time for that run's results, which a step loses only if the two share a core.
"""

import argparse
import math
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from throughput_trial import CLOCKS, Finished, Trial, make_job, outlast

from outlast_api.model_spec import PRESETS
from outlast_core.attempt import StepResult
from outlast_core.data.batch import Batch
from outlast_core.data.prepared import PreparedData, PreparedSource
from outlast_core.output.history import SEGMENT_STEPS, HistoryWriter
from outlast_observability.exposition import definitions, render
from outlast_observability.meter import StepMeter, source_names
from outlast_observability.metrics import JOB_LABELS, JOB_TABLES, PEAK_SECONDS
from outlast_observability.trackers.event_files import EventFiles
from outlast_observability.trackers.job_trackers import LOCAL_SECONDS
from outlast_observability.trackers.points import Points
from outlast_runtime import messages
from outlast_train.engine import loop, norms, row_reader, share, timing, totals, vitals

DEMO = {"layers": 3, "hidden_size": 96, "heads": 4, "kv_heads": 2, "ffn_size": 256}
DEMO_ROWS, DEMO_LENGTH = 6, 96
"""What one of the demo's three nodes has."""
FLUSH_SECONDS, SCRAPE_SECONDS = 1, 15
SERIES_OF_A_MAPPING = 8
ENGINE = ("Losses by source", "Norms by layer", "Timers and memory", "The result and its JSON")
SOURCES, LAYERS, TIMERS, RESULT = ENGINE


@dataclass
class Observed(Trial):
    sent: list[bytes] = field(default_factory=list)
    spent: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))
    """By part and step."""
    kernels: Any = None

    def training(self, step: int, rows: range) -> Batch:
        batch = super().training(step, rows)
        ids = np.stack([batch.sample_ids % len(self.job.data.sources), batch.sample_ids], 1)
        return replace(batch, sample_ids=ids)

    def step_done(self, result: Any = None) -> None:
        self.timed(RESULT, self.send)(result)
        for key, seconds in self.kernels.take_finished():
            self.spent[key] += seconds
        self.step_ends.append(CLOCKS[self.clock]())
        if len(self.step_ends) == self.job.training.steps:
            raise Finished

    def send(self, result: StepResult) -> None:
        self.sent.append(messages.encode(messages.Stepped(attempt=1, rank=0, result=result)))

    def timed(self, part: str, function: Callable[..., Any], launches: bool = False) -> Any:
        """What `launches` kernels on a GPU is charged the GPU's time as well as the host's."""

        def wrapper(*arguments: Any, **options: Any) -> Any:
            key = part, len(self.step_ends)
            start = launches and self.gpu is not None and self.kernels.now()
            began = time.perf_counter()
            result = function(*arguments, **options)
            self.spent[key] += time.perf_counter() - began
            if start:
                self.kernels.add(key, start, self.kernels.now())
            return result

        return wrapper

    def instrument(self) -> None:
        self.kernels = timing.Laps(torch.device("cpu" if self.gpu is None else "cuda"))
        for part, owner, name, launches in (
            (SOURCES, row_reader, "split_by_source", True),
            (SOURCES, share.BySource, "sums", True),
            (SOURCES, totals, "_source_losses", False),
            (LAYERS, norms.GradientNorms, "_by_layer", True),
            (LAYERS, totals, "_layer_norms", False),
            (TIMERS, timing.PhaseClock, "enter", False),
            (TIMERS, timing.PhaseClock, "take_seconds", False),
            (TIMERS, vitals.MemoryGauge, "read", False),
            (RESULT, loop, "StepDetails", False),
            (RESULT, loop, "StepResult", False),
        ):
            setattr(owner, name, self.timed(part, getattr(owner, name), launches))

        def with_a_timed_copy(head: Any, hidden: Any, batch: Any) -> Any:
            # The head's own copy of its terms cannot be timed apart, so one like it comes first.
            if batch.log_likelihoods is not None:
                self.timed(SOURCES, batch.log_likelihoods.copy_, True)(batch.weights.flatten())
            return objective(head, hidden, batch)

        objective = vars(loop)["pretrain_loss"]
        vars(loop)["pretrain_loss"] = with_a_timed_copy


def cpu_seconds(work: Callable[[], Any], repeats: int = 20) -> float:
    """The head's waits for a disk take nothing from training."""
    work()
    began = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - began) / repeats


def scrape(meter: StepMeter) -> bytes:
    """Reads the meter as the head does, and renders every metric of a job."""
    _ = meter.peaks, meter.peaks, meter.phase_seconds, meter.tokens_per_second
    tables = []
    for table in JOB_TABLES:
        values: dict[str, Any] = {}
        for name, metric in definitions(table).items():
            keys = ((str(n),) * len(metric.labels) for n in range(SERIES_OF_A_MAPPING))
            values[name] = dict.fromkeys(keys, 0.5) if metric.labels else 1
        tables.append(table(**values))
    return render(tables, dict.fromkeys(JOB_LABELS, "demo"))


def cost_to_head(trial: Observed, step_seconds: float) -> dict[str, float]:
    """For each step, with a history file half full and a full window of peaks."""
    history, meter = HistoryWriter(str(trial.folder), 1), StepMeter(lambda: 0.0)
    layout, data = trial.layout, trial.sent[-1]

    def take_step() -> None:
        message = messages.decode(data)
        assert isinstance(message, messages.Stepped)
        history.add(message.result, 1, 1, layout)
        meter.add(message.result, 1)

    def flush() -> None:
        take_step()
        history.flush()

    each_step = cpu_seconds(take_step, SEGMENT_STEPS // 2)
    flushes = cpu_seconds(flush) * min(step_seconds / FLUSH_SECONDS, 1)
    assert meter.last
    for _ in range(round(PEAK_SECONDS / step_seconds) - SEGMENT_STEPS // 2):
        meter.add(meter.last, 1)
    scrapes = cpu_seconds(partial(scrape, meter)) * step_seconds / SCRAPE_SECONDS
    return {
        "Head: each step": each_step,
        "Head: flushes": flushes,
        "Head: scrapes": scrapes,
        "Head: TensorBoard": cost_of_event_files(trial, meter.last, step_seconds),
    }


def cost_of_event_files(trial: Observed, result: StepResult, step_seconds: float) -> float:
    """For each step, over one history file."""
    output, names = str(trial.folder / "tracked"), source_names(trial.job.data)
    history, files = HistoryWriter(output, 1), EventFiles(output, 1)
    points = Points(output, 1, SEGMENT_STEPS, names)
    done, spent = files.open(), 0.0
    at_once = math.ceil(LOCAL_SECONDS / step_seconds)
    for steps in batched(range(1, SEGMENT_STEPS + 1), at_once, strict=False):
        for step in steps:
            result = result.model_copy(update={"step": step, "time": step * step_seconds})
            points.step_done(result, 1, {})
            history.add(result, 1, 1, trial.layout)
        history.flush()
        began = time.process_time()
        for due in points.after(done):
            files.send(due)
            done = due[-1].position
        spent += time.process_time() - began
    return spent / SEGMENT_STEPS


def measured(trial: Observed) -> dict[str, str]:
    torch.set_num_threads(trial.threads)
    trial.instrument()
    with tempfile.TemporaryDirectory() as folder:
        trial.folder = Path(folder)
        with suppress(Finished):
            outlast(trial)
        step = float(np.median(np.diff(trial.step_ends)))
        head = cost_to_head(trial, step)
    steps = range(1, len(trial.step_ends))
    engine = {part: median(trial.spent[part, n] for n in steps) for part in ENGINE}
    cells = {part: f"{seconds * 1e6:,.0f} µs" for part, seconds in (engine | head).items()}
    for name, parts in (("Engine", engine), ("Head", head), ("**Together**", engine | head)):
        cells[name] = f"{sum(parts.values()) / step:.3%}"
    return {"Step": f"{step * 1e3:,.1f} ms"} | cells


def make_trial(model: str, sources: int, options: argparse.Namespace) -> Observed:
    demo, own = model == "demo", argparse.Namespace(**vars(options), layers=None)
    if demo:
        own.batch, own.length, own.steps = DEMO_ROWS, DEMO_LENGTH, 30 * options.steps
    precision = "fp32" if demo or options.gpu is None else "bf16"
    job = make_job("tiny" if demo else model, 259 if demo else options.vocabulary, precision, own)
    listed = [PreparedSource(field="", shards=[])] * sources
    data = PreparedData(sequence_length=own.length, sources=listed)
    shaped = job.model.model_copy(update=DEMO if demo else {})
    job = job.model_copy(update={"data": data, "model": shaped})
    shape = job.training.steps * own.batch, own.length + 1
    rows = np.random.default_rng(0).integers(job.model.vocab_size, size=shape)
    return Observed(job, rows, own.batch, options.threads, options.clock, options.gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="small", help="the larger model")
    parser.add_argument("--vocabulary", type=int, default=8192, help="of the larger model")
    parser.add_argument("--length", type=int, default=256, help="tokens in its rows")
    parser.add_argument("--batch", type=int, default=8, help="rows in its step")
    parser.add_argument("--steps", type=int, default=9, help="the demo's model takes 30 times more")
    parser.add_argument("--sources", type=int, default=8)
    parser.add_argument("--gpu", type=int, help="its index; by default the CPU trains")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    cases = [("demo", 1), ("demo", options.sources), (options.preset, options.sources)]
    forks = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, forks, max_tasks_per_child=1) as processes:
        columns = [processes.submit(measured, make_trial(*c, options)).result() for c in cases]
    print(f"torch {torch.__version__}, {options.threads} threads, {options.clock} clock\n")
    print("| Model, sources |", *(f"{model}, {count} |" for model, count in cases))
    print("|---" * (1 + len(cases)) + "|")
    for row in columns[0]:
        print(f"| {row} |", *(f"{column[row]} |" for column in columns))


if __name__ == "__main__":
    main()
