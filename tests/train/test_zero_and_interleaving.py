"""Neither a higher ZeRO stage nor an interleaved pipeline changes the result."""

import pytest
import torch

from outlast_train.model.micro_batch import micro_batch
from outlast_train.objectives.pretrain import pretrain_loss
from outlast_train.parallel.pipeline import run_passes
from outlast_train.parallel.stage import build_stage
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    Counting,
    assert_same_result,
    make_job,
    make_layout,
    run,
)
from tests.train.ranks import on_ranks
from tests.train.tuning import Chats, assert_same_tuning, make_tuning_job, tune

DEEP = MODEL.model_copy(update={"layers": 7})
# Of 7 rows the replicas get unequal shares, and so do the rounds of an interleaved pipeline.
LAYOUTS = {
    "zero-2": make_layout(dp=3, stages=(7,), zero=2),
    "zero-3": make_layout(dp=2, tp=2, stages=(7,), micro=1, zero=3, recompute="selective"),
    "interleaved": make_layout(stages=(2, 3, 2), micro=1, interleave=2),
    "interleaved-replicas": make_layout(dp=2, stages=(4, 3), micro=1, interleave=3),
    "everything": make_layout(2, 2, (4, 3), micro=1, interleave=2, zero=3, recompute="full"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_run_goes_on_in_the_layout_and_after_it(tmp_path, name):
    model = DEEP.model_copy(update={"tied_embeddings": name == "everything"})
    job, alone = make_job(model, steps=6, validation_every=4), make_layout(stages=(7,), micro=7)
    first = run(tmp_path, job, alone, stop_at=1)
    second = run(tmp_path, job, LAYOUTS[name], first.last, stop_at=4)
    third = run(tmp_path, job, alone, second.last)
    ours, theirs = first.results + second.results + third.results, run(tmp_path, job, alone).results
    assert_same_result(ours, theirs)
    assert ours[3].validation_loss == pytest.approx(theirs[3].validation_loss, rel=1e-5)
    for part in "source_losses", "layer_grad_norms":
        expected = getattr(theirs[3].details, part)
        assert getattr(ours[3].details, part) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_replicas_with_unequal_rows_keep_step_in_fine_tuning(tmp_path, objective):
    job = make_tuning_job(objective, steps=3, global_batch_size=5)
    layout = make_layout(dp=2, stages=(2, 1), micro=1, zero=3, interleave=2)
    ours, theirs = (
        tune(tmp_path / str(each.dp), job, each, samples=Chats(job, held_out=1))
        for each in (layout, ONE_PROCESS)
    )
    assert_same_tuning(ours.results, theirs.results)


@pytest.mark.long
@pytest.mark.parametrize("zero", [2, 3])
def test_bf16_gradients_are_summed_in_fp32(tmp_path, zero):
    job = make_job(steps=3, precision="bf16")
    ours, theirs = (
        run(tmp_path, job, make_layout(dp=2, tp=2, micro=1, zero=each)) for each in (zero, 1)
    )
    assert_same_result(ours.results[:1], theirs.results[:1], tolerance=1e-6)


def whole_before_the_last_pass(zero):
    """Whether the first layer's whole weights, and its whole gradients, are in memory then."""
    cpu, weights, seen = torch.device("cpu"), [], []
    stage = build_stage(MODEL, torch.float32, make_layout(dp=2, zero=zero), cpu)
    attention = stage.decoder.layers["0"].attention
    attention.register_forward_pre_hook(lambda *_: weights.append(attention.query))

    def looking(*inputs):
        seen.append((weights[0].untyped_storage().size() > 0, weights[0].grad is not None))
        return pretrain_loss(*inputs)

    batch = micro_batch(Counting().training(1, range(1)), slice(1), cpu, False, 1)
    run_passes(stage, [batch, batch], looking)
    return seen[-1]


@pytest.mark.parametrize(
    ("zero", "whole"), [(1, (True, True)), (2, (True, False)), (3, (False, False))]
)
def test_each_zero_stage_frees_what_it_shards(zero, whole):
    assert on_ranks(2, whole_before_the_last_pass, zero) == [whole] * 2
