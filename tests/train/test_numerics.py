"""No wrong result reaches the weights or a snapshot, and sound steps are computed once."""

import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from outlast_core.attempt import Attempt, CorruptionError
from outlast_train.engine import loop, self_test
from outlast_train.model.decoder import Layer
from outlast_train.parallel import collectives, pipeline
from outlast_train.parallel.audit import Audit
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    Counting,
    StoringHost,
    assert_equal_states,
    assert_same_result,
    make_job,
    make_layout,
    run,
    train_rank,
)
from tests.train.ranks import on_ranks, outcomes_on_ranks

CPU = torch.device("cpu")
# None of these makes the gradient norm an outlier.
GARBAGE = {
    "zeros": torch.Tensor.zero_,
    "noise": lambda tensor: tensor.normal_(0, tensor.std().item()),
    "one-bit": lambda tensor: tensor.view(-1).view(torch.int16)[:1].bitwise_xor_(1),
}


@dataclass
class Fault:
    """Strikes rank 1 in step 2: once, or also when the step is computed again."""

    place: str
    garbage: str = "noise"
    lasting: bool = False

    def install(self, host):
        calls = itertools.count()

        def spoil(tensor, how=GARBAGE[self.garbage]):
            due = dist.get_rank() == 1 and len(host.steps) == 2
            if due and tensor is not None and (self.lasting or next(calls) == 0):
                how(tensor.detach())

        def after(owner, name, action):
            def replacement(*arguments):
                result = original(*arguments)
                action(result, *arguments)
                return result

            original = getattr(owner, name)
            setattr(owner, name, replacement)

        def in_backward(factor):
            def hook(_loss, _head, hidden, _batch):
                hidden.register_hook(lambda gradient: spoil(gradient, lambda g: g.mul_(factor)))

            return lambda: after(loop, "pretrain_loss", hook)

        def in_last_own_layer():
            def hook(output, layer, *_):
                if layer is host.stage.decoder.each_layer()[-1] and output.requires_grad:
                    output.register_hook(lambda gradient: spoil(gradient, lambda g: g.mul_(1e4)))

            after(loop, "build_stage", lambda stage, *_: setattr(host, "stage", stage))
            after(Layer, "forward", hook)

        def in_collective(owner, name):
            return lambda: after(owner, name, lambda _, tensor, *rest: spoil(tensor))

        def in_transfer():
            def spoil_first(works, operations):
                for work in works:
                    work.wait()
                works.clear()
                spoil(next((op.tensor for op in operations if op.op is dist.irecv), None))

            after(pipeline.dist, "batch_isend_irecv", spoil_first)

        {
            "all-gather": in_collective(collectives, "all_gather"),
            "reduce-scatter": in_collective(collectives, "reduce_scatter"),
            "all-reduce": in_collective(dist, "all_reduce"),
            "pipeline": in_transfer,
            "layer": in_last_own_layer,
            "huge": in_backward(1e4),
            "nan": in_backward(torch.nan),
        }[self.place]()


def train_with(fault, attempt, host):
    """The error, the steps of the snapshots, and whether the state is still that of step 1."""
    states, learn, host.steps = [], loop._Steps._learn, []

    def noting(steps, step, learning_rate):
        host.steps.append(step)
        state = steps.optimizer.state()
        states[:] = state, {key: value.clone() for key, value in state.items()}
        return learn(steps, step, learning_rate)

    loop._Steps._learn = noting
    fault.install(host)
    with pytest.raises(Exception) as caught:  # noqa: PT011
        train_rank(attempt, host, Counting())
    now, before = states
    unchanged = host.steps == [1, 2] and all(now[key].equal(before[key]) for key in now)
    return caught.value, [piece.step for piece in host.pieces], unchanged


def outcomes_of(fault, layout, folder):
    model = MODEL.model_copy(update={"layers": sum(layout.stage_layers)})
    attempt = Attempt(job=make_job(model, steps=3), output="", layout=layout)
    host = StoringHost(folder, save_at=(1, 2))
    return on_ranks(layout.world_size, train_with, fault, attempt, host)


@pytest.mark.parametrize(
    ("fault", "layout", "message", "suspects"),
    [
        (Fault("all-gather", "one-bit"), make_layout(dp=2), "garbage in step 2", {()}),
        (Fault("all-gather", "zeros", True), make_layout(dp=2), "garbage in step 2", {()}),
        (Fault("reduce-scatter", "zeros"), make_layout(dp=3), "garbage in step 2", {(1,)}),
        (Fault("reduce-scatter"), make_layout(dp=2), "garbage in step 2", {(), (1,)}),
        (Fault("pipeline", "one-bit"), make_layout(stages=(2, 1)), "garbage in step 2", {()}),
        (Fault("huge"), make_layout(dp=3), "step 2 had the loss", {(1,)}),
        (Fault("huge"), make_layout(dp=2, tp=2), "step 2 had the loss", {(0, 1)}),
        (Fault("huge"), make_layout(stages=(2, 1)), "step 2 had the loss", {(1,)}),
        (Fault("layer"), make_layout(stages=(2, 2, 2), interleave=2), "had the loss", {(1,)}),
        (Fault("nan"), make_layout(dp=2), "gradient norm nan, and then", {(1,)}),
    ],
    ids=lambda value: "-".join(map(str, vars(value).values())) if type(value) is Fault else "",
)
def test_a_wrong_result_stops_all_ranks_and_changes_nothing(
    tmp_path, fault, layout, message, suspects
):
    for error, snapshots, unchanged in outcomes_of(fault, layout, tmp_path):
        assert isinstance(error, CorruptionError)
        assert message in str(error)
        assert error.suspects in suspects
        assert (snapshots, unchanged) == ([1], True)


def test_a_rank_whose_totals_are_garbage_takes_no_step_and_no_snapshot(tmp_path):
    error, snapshots, unchanged = outcomes_of(Fault("all-reduce"), make_layout(dp=2), tmp_path)[1]
    assert (type(error), error.suspects) == (CorruptionError, ())
    assert (snapshots, unchanged) == ([1], True)


def sums_that_pass():
    """Of many ways to spoil a sum, those that go unnoticed."""
    values = torch.tensor([3.5, -2.0, 0.0, torch.inf], dtype=torch.float64)
    audit, all_reduce, seen = Audit(CPU), dist.all_reduce, []

    def passes(spoil):
        def spoiled(tensor):
            own = tensor.clone()
            all_reduce(tensor)
            seen.append(tensor.clone())
            spoil(tensor, own)

        dist.all_reduce = spoiled
        try:
            return audit.sum_over_ranks(values)
        except CorruptionError:
            return None

    ways = {
        "nothing": lambda total, own: None,
        "zeros": lambda total, own: total.zero_(),
        "doubled": lambda total, own: total.mul_(2),
        "not reduced": lambda total, own: total.copy_(own),
        "stale": lambda total, own: total.copy_(seen[-2]),
    }
    passes(ways["nothing"])
    for index, value in itertools.product(range(len(seen[0])), (0.125, torch.nan, torch.inf)):
        ways[index, value] = lambda total, own, i=index, v=value: total[i].fill_(v)
    return {name: result for name, way in ways.items() if (result := passes(way))}


def test_no_garbage_passes_for_a_sum():
    for passed in on_ranks(2, sums_that_pass):
        assert passed == {"nothing": pytest.approx([7, -4, 0, torch.nan], nan_ok=True)}


def count_passes(attempt, host, batches, device):
    def counted(*arguments):
        host.passes += torch.is_grad_enabled()
        return original(*arguments)

    host.passes, original, loop.run_passes = 0, loop.run_passes, counted
    return train_rank(attempt, host, batches, device)


def with_a_low_usual_norm(attempt, *arguments):
    return count_passes(attempt.model_copy(update={"usual_grad_norm": 1e-3}), *arguments)


@pytest.mark.parametrize("layout", [ONE_PROCESS, make_layout(dp=2, stages=(2, 1))], ids=str)
def test_a_true_outlier_is_computed_again_and_changes_no_result(tmp_path, layout):
    job = make_job(steps=3, precision="bf16")
    plain = run(tmp_path, job, layout, rank=count_passes)
    doubted = run(tmp_path, job, layout, rank=with_a_low_usual_norm)
    assert {host.passes for host in plain.hosts} == {3}
    assert {(host.passes, host.step) for host in doubted.hosts} == {(4, 3)}
    assert_equal_states(doubted.last, plain.last)
    assert_same_result(doubted.results, plain.results, tolerance=1e-12)
    assert len({host.pieces[-1].lineage for host in plain.hosts}) == 1
    assert plain.hosts[0].pieces[-1].lineage != doubted.hosts[0].pieces[-1].lineage


@pytest.mark.long
@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_run_seldom_computes_a_step_again(tmp_path, seed):
    job = make_job(steps=300, seed=seed, warmup_steps=20, precision=("fp32", "bf16")[seed % 2])
    hosts = run(tmp_path, job, make_layout(dp=2, micro=4), rank=count_passes).hosts
    print(f"{hosts[0].passes - 300} of 300 steps were computed again")
    assert hosts[0].passes <= 303


def check_with_a_product_that(change):
    def wrong(left, right):
        result = product(left, right)
        result[5, 7] += change
        return result

    product, self_test.product = self_test.product, wrong
    self_test.check_arithmetic(CPU)


def test_the_self_test_finds_one_wrong_value():
    assert outcomes_on_ranks(1, check_with_a_product_that, 0) == [None]
    (error,) = outcomes_on_ranks(1, check_with_a_product_that, 1)
    assert isinstance(error, CorruptionError)
    assert "a matrix product in torch.float32 on cpu" in str(error)
    assert "with 1 of" in str(error)
