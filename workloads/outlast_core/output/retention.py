"""Which checkpoints stay."""

from collections.abc import Iterable, Mapping

from outlast_core.output.log import CheckpointId

_PERIODS = (3600, 24 * 3600)


def retained(
    checkpoints: Mapping[CheckpointId, float], keep: int, decay_steps: Iterable[int]
) -> set[CheckpointId]:
    """`checkpoints` gives each one's commit time, in seconds since the run was created.

    Beside the newest `keep`, the last of each of the two latest past hours and days stays, so
    that one is always about an hour old and one about a day. So does the last before each decay.
    """
    newest = max(checkpoints)
    # An earlier checkpoint of the same or a later step was left behind by a rollback.
    line = [c for c in sorted(checkpoints) if c.step < newest.step or c == newest]
    kept = set(line[-keep:])
    for period in _PERIODS:
        last_of_period = {checkpoints[c] // period: c for c in line}
        kept.update(list(last_of_period.values())[-3:])
    for decay in decay_steps:
        kept.update([c for c in line if c.step <= decay][-1:])
    return kept
