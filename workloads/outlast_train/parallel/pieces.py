"""Which part of each parameter a rank owns. Sharding, saving and loading all ask here."""

from dataclasses import dataclass

from outlast_core.output.manifest import TensorInfo
from outlast_core.planning.layout import Layout


@dataclass(frozen=True)
class Place:
    """A rank's coordinates."""

    stage: int
    replica: int
    peer: int
    """Its index among its tensor parallel peers."""

    @classmethod
    def of(cls, rank: int, layout: Layout) -> Place:
        return cls(rank // (layout.tp * layout.dp), rank // layout.tp % layout.dp, rank % layout.tp)

    def rank(self, layout: Layout) -> int:
        return (self.stage * layout.dp + self.replica) * layout.tp + self.peer


@dataclass(frozen=True)
class Piece:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def peer_share(size: int, peer: int, peers: int) -> range:
    """Shares differ by at most one, so the size need not divide."""
    return range(peer * size // peers, (peer + 1) * size // peers)


def piece_of(info: TensorInfo, layout: Layout, place: Place) -> Piece:
    spans = [range(size) for size in info.shape]
    if info.tp_dim is not None:
        spans[info.tp_dim] = peer_share(info.shape[info.tp_dim], place.peer, layout.tp)
    # As FSDP cuts: equal runs of rows, so the last replicas may get fewer, or none.
    rows = -(-len(spans[0]) // layout.dp)
    spans[0] = spans[0][place.replica * rows : (place.replica + 1) * rows]
    return Piece(tuple(span.start for span in spans), tuple(len(span) for span in spans))


def is_original(info: TensorInfo, place: Place) -> bool:
    """Of a piece that all peers hold, or two stages, only the first copy is saved or counted."""
    return place.stage == info.stage and (info.tp_dim is not None or place.peer == 0)


def saved_pieces(info: TensorInfo, layout: Layout) -> dict[int, Piece]:
    """By rank, pieces that cover a parameter exactly once."""
    places = (Place(info.stage, r, p) for r in range(layout.dp) for p in range(layout.tp))
    pieces = {p.rank(layout): piece_of(info, layout, p) for p in places if is_original(info, p)}
    return {rank: piece for rank, piece in pieces.items() if all(piece.sizes)}
