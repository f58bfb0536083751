"""Published conversations and pairs, from their files to a step of training."""

import math
from functools import partial

import pytest

from tests.corpus.chats import prepare, samples_of
from tests.train.jobs import MODEL, make_layout, train_rank
from tests.train.tuning import make_tuning_job, tune

LENGTH = 2048


def rank_that_opens(attempt, host, open_samples, device):
    """Open shards cannot be sent to another process."""
    train_rank(attempt, host, open_samples(), device)


@pytest.mark.long
@pytest.mark.parametrize(("folder", "objective"), [("sft", "sft"), ("preference", "dpo")])
def test_every_shared_file_trains(tmp_path, shared, folder, objective):
    sources = [{"uri": path, "weight": 1} for path in sorted((shared / "data" / folder).iterdir())]
    data = prepare(tmp_path, *sources, objective=objective, length=LENGTH)
    samples = partial(samples_of, data, tmp_path, size=len(sources))
    assert len({source for source, _ in samples().training_ids(1)}) == len(sources)
    model = MODEL.model_copy(update={"vocab_size": data.tokenizer.size, "layers": 1})
    job = make_tuning_job(objective, model, LENGTH, steps=1, global_batch_size=len(sources))
    run = tune(tmp_path, job, make_layout(stages=(1,)), samples=samples, rank=rank_that_opens)
    (step,) = run.results
    untrained = math.log(2 if objective == "dpo" else model.vocab_size)
    assert step.loss == pytest.approx(untrained, rel=0.05)
    assert step.grad_norm > 0
