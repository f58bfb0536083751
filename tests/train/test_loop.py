"""What the loop promises to its host."""

import subprocess
import sys
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from outlast_core.attempt import Attempt, NumericsError, Wishes
from outlast_train.engine import loop
from outlast_train.engine.norms import GradientNorms
from outlast_train.engine.share import Share
from outlast_train.engine.totals import reduce_step
from outlast_train.parallel import collectives
from outlast_train.parallel.stage import build_stage
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    Counting,
    StoringHost,
    assert_same_result,
    make_job,
    make_layout,
    run,
    train_rank,
)
from tests.train.ranks import on_ranks, outcomes_on_ranks

CPU = torch.device("cpu")


def norm_of_norm_weights(tp):
    model = MODEL.model_copy(update={"kv_heads": 4})
    stage = build_stage(model, torch.float32, make_layout(tp=tp), CPU)
    gradients = {
        name: torch.full_like(weight, float(weight.ndim == 1))
        for name, weight in stage.masters.weights.items()
    }
    loss = torch.zeros((), dtype=torch.float64)
    share = Share([], targets=1)
    return reduce_step(stage, GradientNorms(stage), loss, gradients, share, Wishes()).grad_norm


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_replicated_weights_enter_the_norm_once(tp):
    expected = ((2 * MODEL.layers + 1) * MODEL.hidden_size) ** 0.5
    assert on_ranks(tp, norm_of_norm_weights, tp) == pytest.approx([expected] * tp)


def train_with_a_poisoned_step(attempt, host, poison):
    """Returns the error, and whether the state is still that of step 1."""
    states, fill, objective = [], loop.fill_state, loop.pretrain_loss

    def keep(attempt, stage, state, vitals):
        states.append(state)
        return fill(attempt, stage, state, vitals)

    def poisoned(head, hidden, batch):
        if host.step == 1 and len(states) == 1:
            states.append({key: value.clone() for key, value in states[0].items()})
        strikes = host.step >= 1 and dist.get_rank() == 1
        if strikes and poison == "gradient":
            hidden.register_hook(lambda gradient: gradient * torch.nan)
        return objective(head, hidden, batch) + (torch.inf if strikes and poison == "loss" else 0)

    loop.fill_state, loop.pretrain_loss = keep, poisoned
    with pytest.raises(NumericsError) as caught:
        train_rank(attempt, host, Counting())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert caught.value.step == 2
    return str(caught.value), [piece.step for piece in host.pieces]


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_step_that_is_not_finite_stops_all_ranks_and_changes_nothing(tmp_path, poison):
    attempt = Attempt(job=make_job(), output="", layout=make_layout(dp=2))
    host = StoringHost(tmp_path, save_at=(1, 2))
    for message, snapshots in on_ranks(2, train_with_a_poisoned_step, attempt, host, poison):
        assert message.startswith("step 2 ")
        assert snapshots == [1]


def count_collectives(attempt, host, batches, device):
    with (
        patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gather,
        patch.object(collectives, "reduce_scatter", wraps=collectives.reduce_scatter) as scatter,
    ):
        train_rank(attempt, host, batches, device)
    host.counts = [gather.call_count, scatter.call_count]
    return host


def test_zero_1_gathers_and_scatters_once_a_step(tmp_path):
    job, layout = make_job(steps=2, precision="bf16"), make_layout(dp=2, stages=(2, 1), micro=1)
    batches = Counting(validation_rows=0)
    hosts = run(tmp_path, job, layout, batches=batches, rank=count_collectives).hosts
    # The embedding and two layers, then one layer and the head; with 3 or 4 micro-batches.
    assert [host.counts for host in hosts] == [[6, 6], [6, 6], [4, 4], [4, 4]]


class Swapped(Counting):
    def _row(self, step, row):
        return super()._row(step, {0: 1, 1: 0}.get(row, row))


def test_the_digest_depends_on_the_order_of_rows(tmp_path):
    job = make_job(steps=2)
    plain, swapped = (run(tmp_path, job, ONE_PROCESS, batches=b) for b in (Counting(), Swapped()))
    assert plain.results[0].loss == pytest.approx(swapped.results[0].loss)
    digests = {result.sample_digest for result in plain.results + swapped.results}
    assert len(digests) == 4
    assert all(0 <= digest < 2**53 for digest in digests)


@pytest.mark.parametrize(("rows", "steps"), [(9, [2, 4, 5]), (0, [])])
def test_validation_is_periodic_and_changes_no_step(tmp_path, rows, steps):
    layout, batches = make_layout(dp=2, stages=(2, 1)), Counting(validation_rows=rows)
    often, once = (
        run(tmp_path, make_job(steps=5, validation_every=every), layout, batches=batches).results
        for every in (2, 100)
    )
    assert [result.step for result in often if result.validation_loss is not None] == steps
    assert_same_result(often, once, tolerance=1e-12)


class Weightless(Counting):
    def training(self, step, rows):
        batch = super().training(step, rows)
        return replace(batch, weights=0 * batch.weights)


def test_a_step_with_no_targets_has_no_loss(tmp_path):
    (result,) = run(tmp_path, make_job(steps=1), ONE_PROCESS, batches=Weightless()).results
    assert (result.loss, result.grad_norm, result.step_tokens) == (0, 0, 0)
    assert result.details.source_losses == {}


@dataclass(frozen=True)
class Unreadable(Counting):
    def training(self, step, rows):
        if step == 3:
            raise ValueError("a bad shard")
        return super().training(step, rows)


def test_an_error_in_reading_ahead_surfaces_at_its_own_step(tmp_path):
    attempt = Attempt(job=make_job(), output="", layout=ONE_PROCESS)
    (error,) = outcomes_on_ranks(1, train_rank, attempt, StoringHost(tmp_path), Unreadable())
    assert str(error) == "a bad shard"
    assert len(run(tmp_path, make_job(), ONE_PROCESS, batches=Unreadable(), stop_at=2).results) == 2


def modules_imported_by_training(attempt, host, batches, device):
    before = set(sys.modules)
    train_rank(attempt, host, batches, device)
    host.imported = {name for name in set(sys.modules) - before if name.startswith("torch")}
    return host


def test_a_forked_rank_imports_no_more_of_torch(tmp_path):
    job = make_job(steps=2, precision="bf16", masked=True)
    first = run(tmp_path, job, ONE_PROCESS, rank=modules_imported_by_training, stop_at=1)
    layout = make_layout(dp=2, stages=(2, 1), recompute="full")
    second = run(tmp_path, job, layout, first.last, rank=modules_imported_by_training)
    assert [host.imported for host in first.hosts + second.hosts] == [set()] * 5


def test_importing_the_loop_is_safe_before_a_fork():
    script = """
import sys, threading, torch
from torch.overrides import TorchFunctionMode
import torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp

class Forbidden(TorchFunctionMode):
    def __torch_function__(self, function, *args, **kwargs):
        raise AssertionError(function)

with Forbidden():
    import outlast_train.engine.loop
assert not torch.cuda.is_initialized() and threading.active_count() == 1
assert not {"s3fs", "ray", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
