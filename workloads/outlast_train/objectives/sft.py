"""Next-token prediction on the replies alone."""

from torch import Tensor

from outlast_train.model.micro_batch import MicroBatch
from outlast_train.model.vocabulary import Head
from outlast_train.objectives.pretrain import pretrain_loss


def sft_loss(head: Head, hidden: Tensor, batch: MicroBatch) -> Tensor:
    assert batch.target_places is not None
    return pretrain_loss(head, hidden.index_select(0, batch.target_places), batch)
