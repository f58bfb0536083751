"""Packed conversations and pairs on CUDA, against the CPU."""

import math

import pytest
import torch

from outlast_train.engine.packing import documents_of, pack
from outlast_train.model.context import Context, attend
from outlast_train.model.decoder import DTYPES
from tests.train.jobs import MODEL, ONE_PROCESS, make_layout, on_own_gpu
from tests.train.tuning import Chats, assert_same_tuning, make_tuning_job, tune

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

WIDE = MODEL.model_copy(update={"hidden_size": 256, "ffn_size": 512, "init_std": 0.02})


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_a_reply_sees_its_shared_prompt_and_nothing_else(precision, tolerance):
    samples = Chats(make_tuning_job("dpo", WIDE, length=600))
    pairs = list(map(documents_of, samples.training.read(samples.training_ids(1))))
    outcomes = []
    for device, dtype in (("cpu", torch.float32), ("cuda", DTYPES[precision])):
        batch, random = pack(pairs, 8, torch.device(device)), torch.Generator().manual_seed(0)
        assert batch.documents.key_places is not None
        *heads, upstream = (
            torch.randn(*batch.tokens.shape, count, 64, generator=random).to(device, dtype)
            for count in (4, 2, 2, 4)
        )
        context = Context(WIDE, batch.tokens, batch.documents, dtype)
        assert context.flash == (dtype == torch.bfloat16)
        mixed = attend(*(each.requires_grad_() for each in heads), context)
        outcomes.append([mixed, *torch.autograd.grad(mixed, heads, upstream)])
    for theirs, ours in zip(*outcomes, strict=True):
        torch.testing.assert_close(ours.float().cpu(), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "layout",
    [ONE_PROCESS, make_layout(micro=1, recompute="full"), make_layout(2, 2, (2, 1))],
    ids=lambda layout: f"{layout}, {layout.recompute}",
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_gpus_give_the_result_of_the_cpu(shm_path, objective, precision, tolerance, layout):
    settings = {"length": 200, "steps": 6, "learning_rate": 2e-5}
    theirs = tune(shm_path / "cpu", make_tuning_job(objective, WIDE, **settings), ONE_PROCESS)
    job = make_tuning_job(objective, WIDE, precision=precision, **settings)
    first = tune(shm_path / "gpu", job, layout, device="cuda", rank=on_own_gpu, stop_at=3)
    second = tune(shm_path / "gpu", job, layout, first.last, device="cuda", rank=on_own_gpu)
    assert_same_tuning(first.results + second.results, theirs.results, tolerance)
    assert objective == "sft" or first.results[0].loss == pytest.approx(math.log(2), rel=1e-9)
