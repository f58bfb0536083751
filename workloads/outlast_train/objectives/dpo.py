"""Direct preference optimisation."""

import torch
from torch import Tensor
from torch.nn import functional

from outlast_train.model.micro_batch import MicroBatch
from outlast_train.model.vocabulary import Head


def dpo_loss(head: Head, hidden: Tensor, batch: MicroBatch, beta: float) -> Tensor:
    """A sum over pairs. A target's weight is 1 in a chosen reply, and -1 in a rejected one."""
    pairs, places = batch.pairs, batch.target_places
    assert pairs is not None
    assert places is not None
    terms = head.log_probabilities(hidden.index_select(0, places), batch.targets) * batch.weights
    # One more, for the filler of a micro-batch that has no target.
    sums = terms.new_zeros(len(pairs.reference) + 1, dtype=torch.float64)
    gains = sums.index_add(0, pairs.of_target, terms.double())[:-1] - pairs.reference
    pairs.gains.copy_(gains.detach())
    log_likelihoods = functional.logsigmoid(beta * gains)
    if batch.log_likelihoods is not None:
        batch.log_likelihoods.copy_(log_likelihoods.detach())
    return -log_likelihoods.sum()
