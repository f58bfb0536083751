"""How a model and a batch are spread over workers."""

from itertools import accumulate

from outlast_api.job import Recompute
from outlast_api.schema import Record


class Layout(Record):
    """Ranks count through tensor parallel peers first, then replicas, then stages."""

    dp: int
    tp: int
    stage_layers: tuple[int, ...]
    """How many layers each pipeline stage holds."""
    micro_batch_size: int
    recompute: Recompute = "none"

    @property
    def pp(self) -> int:
        return len(self.stage_layers)

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp

    def layers_of(self, stage: int) -> range:
        bounds = [0, *accumulate(self.stage_layers)]
        return range(bounds[stage], bounds[stage + 1])

    def rows_of(self, replica: int, batch_size: int) -> range:
        """A replica's rows of a batch. Shares differ by at most one row, and may be empty."""
        return range(replica * batch_size // self.dp, (replica + 1) * batch_size // self.dp)

    def __str__(self) -> str:
        return f"DP {self.dp}, TP {self.tp}, PP {self.pp}"
