"""The order of a stage's passes: 1F1B, interleaved or not, for any number of micro-batches."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from outlast_core.planning.layout import Layout


class Pass(NamedTuple):
    backward: bool
    chunk: int
    micro_batch: int


def passes_of(layout: Layout, stage: int, count: int) -> list[Pass]:
    """Micro-batches go in rounds, and a round goes through each chunk before the next begins."""
    chunks = range(layout.interleave)
    rounds = _rounds(layout, count)
    forward = [Pass(False, chunk, index) for each in rounds for chunk in chunks for index in each]
    backward = [Pass(True, chunks[-1 - chunk], index) for _, chunk, index in forward]
    ahead = most_in_flight(layout, stage, count) - 1
    steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return forward[:ahead] + steady + backward[len(forward) - ahead :]


def most_in_flight(layout: Layout, stage: int, count: int) -> int:
    """How many forward passes, each of one chunk, a stage keeps the activations of at once."""
    longest_round = -(-count // max(count // layout.pp, 1))
    ahead = (layout.interleave - 1) * longest_round + layout.pp - stage
    return min(ahead, count * layout.interleave)


def _rounds(layout: Layout, count: int) -> list[range]:
    """In a round of fewer micro-batches than stages, the first stage would wait for the last."""
    rounds = max(count // layout.pp, 1)
    each, extra = divmod(count, rounds)
    sizes = (each + (number < extra) for number in range(rounds))
    return [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
