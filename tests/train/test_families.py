"""Each family's import, training and export, against `transformers`."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from outlast_core.weights.pinning import pin_weights
from outlast_train.engine import loop
from outlast_train.model.export import export_model
from tests.train.families import FAMILIES, job_from, load_export, random_model
from tests.train.jobs import (
    ONE_PROCESS,
    Counting,
    assert_same_result,
    make_layout,
    rewritten,
    run,
    train_rank,
    whole_state,
)
from tests.train.logits import logits_in

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.from_numpy(Counting(length=12).training(999, range(3)).tokens)
STOP = 2
EVERY_SPLIT = make_layout(dp=2, tp=2, stages=(2, 1))


def assert_same_logits(ours, theirs):
    print(f"worst logit error: {(ours - theirs).abs().max():.1e} of {theirs.abs().max():.1f}")
    assert theirs.abs().max() > 2
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """A published model in several files, a job that starts from it, and its unbroken run."""
    folder, model = tmp_path_factory.mktemp(request.param), random_model(request.param)
    model.save_pretrained(folder / "published", max_shard_size="40KB")
    job = job_from(folder / "published", steps=STOP + 20, learning_rate=1e-3)
    unbroken = run(folder, job, ONE_PROCESS)
    return SimpleNamespace(name=request.param, model=model, job=job, unbroken=unbroken)


def test_imported_weights_give_the_logits_of_transformers(family):
    ours = logits_in(make_layout(tp=2, stages=(1, 2)), family.job, TOKENS)
    assert_same_logits(ours, family.model(TOKENS).logits)
    assert family.job.model.parameters == family.model.num_parameters()


def test_training_and_its_export_match_a_plain_loop(family, tmp_path):
    model, settings = random_model(family.name), family.job.training.optimizer
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, settings.weight_decay), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (settings.beta1, settings.beta2), settings.epsilon)
    for result in family.unbroken.results:
        batch = Counting().training(result.step, range(7))
        tokens, targets, weights = map(torch.tensor, (batch.tokens, batch.targets, batch.weights))
        losses = functional.cross_entropy(model(tokens).logits.mT, targets, reduction="none")
        loss = (losses * weights).sum() / weights.sum()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.gradient_clip)
        optimizer.step()
        optimizer.zero_grad()
        assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), 1e-4)
    export_model(family.job, str(tmp_path), str(family.unbroken.last))
    exported = load_export(tmp_path / "model")
    assert type(exported) is type(model)
    assert_same_logits(exported(TOKENS).logits, model(TOKENS).logits)
    assert pin_weights(str(tmp_path / "model")).model == family.job.model


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param(make_layout(dp=2), make_layout(tp=2, stages=(2, 1)), id="dp-to-tp-pp"),
        *(
            pytest.param(*layouts, id=name, marks=pytest.mark.long)
            for name, layouts in {
                "all-to-dp3": (EVERY_SPLIT, make_layout(dp=3)),
                "pp3-to-all": (make_layout(stages=(0, 3, 0)), EVERY_SPLIT),
                "recompute": [make_layout(tp=2, recompute=mode) for mode in ("full", "selective")],
            }.items()
        ),
    ],
)
def test_layouts_and_resumes_give_one_result(family, tmp_path, before, after):
    first = run(tmp_path, family.job, before, stop_at=STOP)
    second = run(tmp_path, family.job, after, first.last)
    assert len(second.results) == 20
    assert_same_result(first.results + second.results, family.unbroken.results)


@pytest.mark.long
@pytest.mark.parametrize("layout", [ONE_PROCESS, make_layout(dp=2), EVERY_SPLIT], ids=str)
def test_bf16_stays_close_to_fp32(family, tmp_path, layout):
    training = family.job.training.model_copy(update={"precision": "bf16"})
    results = run(tmp_path, family.job.model_copy(update={"training": training}), layout).results
    assert_same_result(results, family.unbroken.results, tolerance=5e-2)


def train_and_keep_masters(attempt, host, batches, device):
    stages, build = [], loop.build_stage
    loop.build_stage = lambda *arguments: stages.append(build(*arguments)) or stages[0]
    train_rank(attempt, host, batches, device)
    host.masters = stages[0].masters.weights
    return host


@pytest.mark.long
def test_copies_stay_identical_and_a_tied_matrix_is_stored_once(tmp_path):
    random_model("qwen3").save_pretrained(tmp_path / "published")
    job = job_from(tmp_path / "published", steps=20)
    done = run(tmp_path, job, EVERY_SPLIT, rank=train_and_keep_masters)
    masters = [host.masters for host in done.hosts]
    for first, last in zip(masters[:4], masters[4:], strict=True):
        assert torch.equal(first["embedding.weight"], last["embedding.weight"])
    for peer, other in zip(masters[::2], masters[1::2], strict=True):
        assert all(torch.equal(peer[name], other[name]) for name in peer if "norm" in name)
    stored = sum(value.numel() for value in whole_state(done.last).values())
    assert stored == 3 * job.model.parameters
    assert_same_result(done.results, run(tmp_path, job, ONE_PROCESS).results)


@pytest.fixture(scope="module")
def smol():
    """The real model, some of its tokens, and their logits in `transformers`."""
    from transformers import AutoTokenizer

    text = "def mean(values):\n    return sum(values) / len(values)  # 平均值, as in school. " * 4
    tokens = torch.tensor([AutoTokenizer.from_pretrained(SMOL).encode(text)[:96]])
    with torch.no_grad():
        return job_from(f"hf://{SMOL}"), tokens, load_export(SMOL)(tokens).logits


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [make_layout(stages=(30,)), make_layout(tp=3, stages=(30,)), make_layout(stages=(15, 15))],
    ids=str,
)
def test_smollm2_has_the_logits_of_transformers(smol, layout):
    job, tokens, expected = smol
    assert_same_logits(logits_in(layout, job, tokens), expected)


@pytest.mark.long
def test_smollm2_has_them_after_export(smol, tmp_path):
    job, tokens, expected = smol
    checkpoint = rewritten(tmp_path, job, make_layout(tp=3, stages=(15, 15)))
    export_model(job, str(tmp_path), str(checkpoint))
    assert_same_logits(load_export(tmp_path / "model")(tokens).logits, expected)
