"""Which checkpoints stay."""

from collections.abc import Iterable, Mapping

from outlast_core.output.log import CheckpointId, RunLog

SPIKE_WINDOW_STEPS = 32
"""How far behind the newest step a rollback may have to begin."""
_PERIODS = (3600, 24 * 3600)


def retained(
    checkpoints: Mapping[CheckpointId, float], keep: int, decay_steps: Iterable[int]
) -> set[CheckpointId]:
    """`checkpoints` gives each one's commit time, in seconds since the run was created.

    Beside the newest `keep`, the last of each of the two latest past hours and days stays, so
    that one is always about an hour old and one about a day. Likewise, one is always from
    before the spike window. The last before each decay stays too.
    """
    newest = max(checkpoints)
    # An earlier checkpoint of the same or a later step was left behind by a rollback.
    line = [c for c in sorted(checkpoints) if c.step < newest.step or c == newest]
    kept = set(line[-keep:])
    lasts = [{checkpoints[c] // period: c for c in line} for period in _PERIODS]
    lasts.append({c.step // SPIKE_WINDOW_STEPS: c for c in line})
    for last_of_period in lasts:
        kept.update(list(last_of_period.values())[-3:])
    for decay in decay_steps:
        kept.update([c for c in line if c.step <= decay][-1:])
    return kept


def recent_returns(log: RunLog, newest_step: int) -> set[CheckpointId]:
    """Those that the job went back to, until a later one is surely from before the spike window."""
    recent = {step for step in log.returns if newest_step < step + 2 * SPIKE_WINDOW_STEPS}
    return {checkpoint for checkpoint in log.checkpoints if checkpoint.step in recent}
