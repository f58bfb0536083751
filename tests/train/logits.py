"""The logits of a job's starting weights, as the ranks of a layout compute them."""

import torch

from outlast_core.attempt import Vitals
from outlast_train.engine.start import load_weights
from outlast_train.model.micro_batch import MicroBatch
from outlast_train.parallel.pipeline import run_passes
from outlast_train.parallel.stage import build_stage
from tests.train.ranks import on_ranks


def logits_in(layout, job, tokens):
    by_rank = on_ranks(layout.world_size, rank_logits, layout, job, tokens)
    return torch.cat(by_rank[-layout.tp :], 1).view(*tokens.shape, -1)


@torch.no_grad()
def rank_logits(layout, job, tokens):
    """On the last stage, those of this rank's share of the vocabulary."""
    stage = build_stage(job.model, torch.float32, layout, torch.device("cpu"))
    load_weights(job, stage, Vitals())
    stage.masters.publish()
    found = []

    def keep_logits(head, hidden, _batch):
        found.append(hidden @ head.weight.T)
        return torch.zeros(())

    run_passes(stage, [MicroBatch(tokens, tokens, tokens)], keep_logits)
    return found[0] if found else None
