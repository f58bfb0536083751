"""How a model and a batch are spread over workers."""

from itertools import accumulate, chain, pairwise, starmap

from outlast_api.job import Recompute, ZeroStage
from outlast_api.schema import Record


class Layout(Record):
    """Ranks count through tensor parallel peers first, then replicas, then stages."""

    dp: int
    tp: int
    stage_layers: tuple[int, ...]
    """How many layers each pipeline stage holds."""
    micro_batch_size: int
    recompute: Recompute = "none"
    zero: ZeroStage = 1
    interleave: int = 1
    """Into how many chunks each stage's layers are cut. The stages' chunks take turns."""

    @property
    def pp(self) -> int:
        return len(self.stage_layers)

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def replicas_keep_step(self) -> bool:
        """Whether all must run as many micro-batches, since each takes part in collectives."""
        return self.zero > 1 and self.dp > 1

    def chunk_sizes(self, stage: int) -> list[int]:
        """The last is the shortest, since on the last stage it also has the head."""
        each, extra = divmod(self.stage_layers[stage], self.interleave)
        return [each + (chunk < extra) for chunk in range(self.interleave)]

    def chunks_of(self, stage: int) -> list[range]:
        """The layers of each of a stage's chunks."""
        by_turn = zip(*map(self.chunk_sizes, range(self.pp)), strict=True)
        bounds = accumulate(chain.from_iterable(by_turn), initial=0)
        return list(starmap(range, pairwise(bounds)))[stage :: self.pp]

    def rows_of(self, replica: int, batch_size: int) -> range:
        """A replica's rows of a batch. Shares differ by at most one row, and may be empty."""
        return range(replica * batch_size // self.dp, (replica + 1) * batch_size // self.dp)

    def __str__(self) -> str:
        return f"DP {self.dp}, TP {self.tp}, PP {self.pp}"
