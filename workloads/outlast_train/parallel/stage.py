"""Builds one rank's part of the model. No rank ever holds more."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from outlast_api.architecture import Architecture
from outlast_core.output.manifest import TensorInfo
from outlast_core.planning.layout import Layout
from outlast_train.model.decoder import EMBEDDING, Decoder
from outlast_train.model.vocabulary import Head
from outlast_train.parallel.audit import Audit
from outlast_train.parallel.groups import Groups, form_groups
from outlast_train.parallel.masters import Masters, ShardedMasters, WholeMasters
from outlast_train.parallel.pieces import Piece, piece_of
from outlast_train.parallel.recompute import apply_recompute
from outlast_train.parallel.tensor import split_among_peers, split_dim, sum_among_peers
from outlast_train.parallel.waiting import waiting


@dataclass(frozen=True)
class Stage:
    decoder: Decoder
    masters: Masters
    tensors: dict[str, TensorInfo]
    layout: Layout
    groups: Groups
    device: torch.device
    audit: Audit

    def piece(self, name: str) -> Piece:
        return piece_of(self.tensors[name], self.layout, self.groups.place)

    def take_gradients(self) -> dict[str, Tensor]:
        """The whole step's gradient of each master weight."""
        gradients = self.masters.take_gradients()
        if self.groups.peers is not None:
            shared = [gradients[name] for name, info in self.tensors.items() if info.tp_dim is None]
            sum_among_peers(shared, self.groups.peers)
        if self.decoder.architecture.tied_embeddings and self.layout.pp > 1:
            self._sum_between_ends(gradients.get(EMBEDDING))
        return gradients

    @waiting()
    def _sum_between_ends(self, gradient: Tensor | None) -> None:
        """The first and the last stage each hold a tied embedding, and take the same step."""
        if gradient is None or not gradient.numel():
            return
        other_end = self.layout.pp - 1 - self.groups.place.stage
        theirs = torch.empty_like(gradient)
        self.audit.sent(gradient)
        transfers = [
            dist.P2POp(transfer, tensor, group=self.groups.stages, group_peer=other_end)
            for transfer, tensor in ((dist.isend, gradient), (dist.irecv, theirs))
        ]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        self.audit.received(theirs)
        gradient += theirs


def build_stage(
    model: Architecture, dtype: torch.dtype, layout: Layout, device: torch.device
) -> Stage:
    """The weights are allocated, and not yet filled."""
    groups, audit = form_groups(layout, device), Audit(device)
    with torch.device("meta"):
        decoder = Decoder(model, dtype)
        # Even a tied head computes with a parameter of its own. The masters tie it again.
        decoder.head = Head(model)
    _keep_stage(decoder, layout, groups.place.stage)
    weights = {decoder.stored_name(name): weight for name, weight in decoder.named_parameters()}
    tensors = {
        name: TensorInfo(
            shape=weight.shape,
            stage=0 if name == EMBEDDING else groups.place.stage,
            tp_dim=split_dim(name, weight),
        )
        for name, weight in weights.items()
    }
    if groups.peers is not None:
        split_among_peers(decoder, groups.peers)
    for layer in decoder.each_layer():
        apply_recompute(layer, layout.recompute)
    masters: Masters = (
        WholeMasters(decoder, device)
        if groups.replicas is None
        else ShardedMasters(decoder, device, layout, groups, audit)
    )
    return Stage(decoder, masters, tensors, layout, groups, device, audit)


def _keep_stage(decoder: Decoder, layout: Layout, stage: int) -> None:
    kept = {index for chunk in layout.chunks_of(stage) for index in chunk}
    for index in list(decoder.layers):
        if int(index) not in kept:
            del decoder.layers[index]
    if stage > 0:
        decoder.embedding = None
    if stage < layout.pp - 1:
        decoder.norm = decoder.head = None
