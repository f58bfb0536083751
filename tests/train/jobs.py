"""A small job, data for it, and a host that stores its snapshots as checkpoints."""

import json
import shutil
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from outlast_api.architecture import Architecture
from outlast_api.training_spec import Optimizer, Schedule
from outlast_core.attempt import Attempt, Vitals, Wishes
from outlast_core.data.batch import Batch
from outlast_core.data.prepared import PreparedData, PreparedSource
from outlast_core.output.manifest import Manifest, rank_file_name
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolved import ResolvedJob, ResolvedTraining
from outlast_train.engine.loop import train
from tests.train.ranks import on_ranks

# Neither 2 nor 3 divides the vocabulary, the feed-forward width, the length or the batch.
MODEL = Architecture(
    layers=3, hidden_size=32, heads=4, kv_heads=2, ffn_size=55, vocab_size=101, init_std=0.05
)
LENGTH = 13
SOURCES = 3


def make_job(model=MODEL, masked=False, tokenizer=None, length=LENGTH, sources=SOURCES, **training):
    defaults = {
        "steps": 20,
        "global_batch_size": 7,
        "learning_rate": 3e-3,
        "warmup_steps": 0,
        "schedule": Schedule(type="constant"),
        "optimizer": Optimizer(),
        "precision": "fp32",
        "seed": 5,
        "validation_every": 10,
        "validation_samples": 9,
    }
    data = PreparedData.model_construct(
        sequence_length=length,
        mask_between_documents=masked,
        tokenizer=tokenizer,
        sources=[PreparedSource(field=f"sources[{n}]", shards=[]) for n in range(sources)],
    )
    return ResolvedJob(model=model, data=data, training=ResolvedTraining(**defaults | training))


def make_layout(dp=1, tp=1, stages=(MODEL.layers,), micro=2, **more):
    return Layout(dp=dp, tp=tp, stage_layers=stages, micro_batch_size=micro, **more)


ONE_PROCESS = make_layout(micro=7)


@dataclass(frozen=True)
class Counting:
    """Rows that count upward with some noise. Their numbers of targets are very uneven."""

    vocab_size: int = MODEL.vocab_size
    length: int = LENGTH
    validation_rows: int = 9

    def training(self, step, rows):
        columns = zip(*(self._row(step, row) for row in rows), strict=True)
        return Batch(*map(np.stack, columns))

    def validation(self, rows):
        return self.training(0, rows)

    def _row(self, step, row):
        random, places = np.random.default_rng([step, row]), np.arange(self.length)
        strides = random.choice([1, 2, 17], self.length + 1, p=[0.8, 0.15, 0.05])
        ids = (random.integers(self.vocab_size) + strides.cumsum()) % self.vocab_size
        weights = random.random(self.length) < (1.0, 0.1, 0.6, 0.0)[row % 4]
        starts = (random.random(self.length) < 0.2) | (places == 0)
        positions = places - np.maximum.accumulate(places * starts)
        sample_id = np.array([(step + row) % SOURCES, step * 1000 + row])
        return ids[:-1], ids[1:], weights.astype(np.float32), positions, starts.cumsum(), sample_id


@dataclass
class StoringHost:
    """Wishes come from the last rank alone, so the others must hear of them."""

    folder: Path
    step: int = 0
    save_at: tuple = ()
    stop_at: int | None = None
    results: list = field(default_factory=list)
    pieces: list = field(default_factory=list)
    vitals: Vitals = field(default_factory=Vitals)
    milestones: list = field(default_factory=list)
    begun: int = 0
    ended: int = 0

    def reached(self, milestone):
        self.milestones.append(milestone)

    def wishes(self):
        self.step += 1
        # A rank that is still writing the snapshot before would veto this one.
        while self.step in self.save_at and self.ended < self.begun:
            time.sleep(0.001)
        if dist.get_rank() < dist.get_world_size() - 1:
            return Wishes()
        return Wishes(save=self.step in self.save_at, stop=self.step == self.stop_at)

    def step_done(self, result):
        self.results.append(result)

    def snapshot_path(self, last):
        self.begun += 1
        return self.folder / f"memory-{dist.get_rank()}"

    def snapshot_done(self, piece):
        self.ended += 1
        self.store(piece)

    def store(self, piece):
        target = self.folder / str(piece.step)
        target.mkdir(exist_ok=True)
        shutil.copyfile(piece.path, target / rank_file_name(piece.rank))
        self.pieces.append(piece)


@dataclass
class Run:
    results: list
    checkpoints: dict
    hosts: list

    @property
    def last(self):
        return self.checkpoints[max(self.checkpoints)]


def train_rank(attempt, host, batches, device="cpu"):
    train(attempt, host, torch.device(device), batches)
    return host


def on_own_gpu(attempt, host, batches, device):
    return train_rank(attempt, host, batches, f"cuda:{torch.cuda.current_device()}")


def run(folder, job, layout, start=None, batches=None, device="cpu", rank=train_rank, **wishes):
    """Trains in a new folder below `folder`, from the checkpoint `start` if there is one."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    attempt = Attempt(job=job, output=str(folder), layout=layout, checkpoint=start and str(start))
    step = int(start.name) if start else 0
    batches = batches or Counting(job.model.vocab_size, job.data.sequence_length)
    arguments = (attempt, StoringHost(folder, step, **wishes), batches, device)
    backend = "gloo" if device == "cpu" else "nccl"
    hosts = on_ranks(layout.world_size, rank, *arguments, backend=backend)
    checkpoints = {}
    for pieces in zip(*(host.pieces for host in hosts), strict=True):
        manifest = Manifest(
            step=pieces[0].step,
            total_tokens=pieces[0].total_tokens,
            layout=layout,
            tensors={name: info for piece in pieces for name, info in piece.tensors.items()},
            files=[piece.file for piece in pieces],
        )
        checkpoints[manifest.step] = folder / str(manifest.step)
        (checkpoints[manifest.step] / "manifest.json").write_text(manifest.model_dump_json())
    return Run(hosts[0].results, checkpoints, hosts)


def with_steps(job, steps):
    return job.model_copy(update={"training": job.training.model_copy(update={"steps": steps})})


def rewritten(folder, job, layout, start=None):
    """The checkpoint `start`, or the initial state, as `layout` saves it without training."""
    return run(folder, with_steps(job, 0), layout, start).last


def whole_state(checkpoint):
    """Every tensor, put together with the safetensors library and none of the engine's code."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    parts = defaultdict(lambda: defaultdict(list))
    for rank in range(len(manifest["files"])):
        for key, piece in safetensors.torch.load_file(checkpoint / rank_file_name(rank)).items():
            parts[key][rank % manifest["layout"]["tp"]].append(piece)
    state = {}
    for key, by_peer in parts.items():
        info = manifest["tensors"][key.partition("/")[2]]
        slices = [torch.cat(by_peer[peer]) for peer in sorted(by_peer)]
        state[key] = torch.cat(slices, dim=info["tpDim"] or 0)
        assert list(state[key].shape) == info["shape"]
    return state


def assert_equal_states(checkpoint, other):
    torch.testing.assert_close(whole_state(checkpoint), whole_state(other), rtol=0, atol=0)


def assert_same_details(ours, theirs, tolerance):
    # One source or one layer averages less rounding away than the whole does.
    for field_name, whole in (("source_losses", ours.loss), ("layer_grad_norms", ours.grad_norm)):
        found, expected = (getattr(each.details, field_name) for each in (ours, theirs))
        close = pytest.approx(expected, rel=3 * tolerance, abs=tolerance * whole)
        assert found == close, f"the results differ in {field_name}: {found}, {expected}"


def assert_same_result(results, reference, tolerance=1e-4):
    """The project's "same result", for each of `results` and the reference's step of its number."""
    assert results
    expected, errors = {result.step: result for result in reference}, []
    for ours in results:
        theirs = expected[ours.step]
        for exact in ("sample_digest", "learning_rate", "step_tokens", "total_tokens"):
            assert getattr(ours, exact) == getattr(theirs, exact), exact
        errors += [ours.loss / theirs.loss - 1, ours.grad_norm / theirs.grad_norm - 1]
        assert_same_details(ours, theirs, tolerance)
        if theirs.validation_loss is not None:
            errors.append(ours.validation_loss / theirs.validation_loss - 1)
    worst = np.abs(errors).max()
    print(f"worst relative error over {len(results)} steps: {worst:.1e}")
    assert worst < tolerance, "the results differ"
