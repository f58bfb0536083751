"""Next-token prediction."""

from typing import cast

from torch import Tensor

from outlast_train.model.micro_batch import MicroBatch
from outlast_train.model.vocabulary import Head


def pretrain_loss(head: Head, hidden: Tensor, batch: MicroBatch) -> Tensor:
    """A sum, not a mean: only the whole step knows how many targets there are."""
    return cast(Tensor, -head(hidden, batch.targets, batch.weights, batch.log_likelihoods))
