"""The charts of what each step measured."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from outlast_observability.report.clock import Clock
from outlast_observability.report.drawing import RED, RUN_COLOURS, new_figure, svg_of
from outlast_observability.report.run import Run
from outlast_observability.report.steps import Floats
from outlast_observability.report.thinning import extremes, medians
from outlast_observability.report.words import amount

_WIDTH, _HEIGHT = 360, 200
_BUCKETS = 300
_TREND_BUCKETS = 100
_LATEST_STEPS = 500
_MOST_DOTS = 40
# Above this ratio of highest to lowest, a spike would flatten the rest of a linear scale.
_LOG_RATIO = 20


class Curve(NamedTuple):
    title: str
    column: str
    spiky: bool = False
    """Shows the steps that were rolled back too, and may take a log scale."""
    noisy: bool = True
    after: int = 0
    """Leaves out the steps up to this one."""


_LOSS = Curve("Loss", "loss", spiky=True)
_OTHERS = (
    Curve("Validation loss", "validation_loss", noisy=False),
    Curve("Validation bits per byte", "validation_bits_per_byte", noisy=False),
    Curve("Gradient norm", "grad_norm", spiky=True),
    Curve("Learning rate", "learning_rate", noisy=False),
    Curve("Tokens per second", "throughput"),
    Curve("Reward margin", "reward_margin"),
    Curve("Reward accuracy", "reward_accuracy"),
    Curve("Validation reward margin", "validation_reward_margin", noisy=False),
    Curve("Validation reward accuracy", "validation_reward_accuracy", noisy=False),
)


class Chart(NamedTuple):
    title: str
    note: str
    svg: Markup


def charts_of(runs: Sequence[tuple[Run, Clock]]) -> list[Chart]:
    curves = [_LOSS, *_close_ups([run for run, _ in runs]), *_OTHERS]
    return [chart for curve in curves if (chart := _chart(curve, runs))]


def _close_ups(runs: Sequence[Run]) -> Iterator[Curve]:
    """In a long run, the fall of the first steps dwarfs all that follows."""
    reached = min((int(run.steps["step"][-1]) for run in runs if len(run.steps)), default=0)
    if reached > 4 * _LATEST_STEPS:
        yield Curve("Loss, without the first tenth", "loss", after=reached // 10)
        if len(runs) == 1:
            title = f"Loss, last {_LATEST_STEPS} steps"
            yield Curve(title, "loss", spiky=True, after=reached - _LATEST_STEPS)


def _chart(curve: Curve, runs: Sequence[tuple[Run, Clock]]) -> Chart | None:
    jobs = [run.log.job for run, _ in runs]
    # Steps of different sizes do not compare.
    by_step = len({(j.training.global_batch_size, j.data.sequence_length) for j in jobs}) == 1
    along = "step" if by_step else "total_tokens"
    lines = [_points(curve, run, clock, along, run.kept) for run, clock in runs]
    if not any(len(x) for x, _ in lines):
        return None
    figure = new_figure(_WIDTH, _HEIGHT)
    axes, notes = figure.add_axes((0.16, 0.2, 0.79, 0.77)), []
    for (x, y), colour in zip(lines, RUN_COLOURS, strict=False):
        _draw(axes, x, y, colour, trend=curve.noisy and len(x) > 4 * _TREND_BUCKETS)
    if curve.spiky and len(runs) == 1:
        x, y = _points(curve, *runs[0], along, runs[0][0].rolled_back)
        if len(x):
            few = extremes(x, y, _BUCKETS // 2)
            axes.plot(x[few], y[few], ".", color=RED, markersize=4, zorder=1.5)
            lines.append((x, y))
            notes.append("red: rolled back")
    values = np.concatenate([y for _, y in lines])
    if curve.spiky and 0 < values.min() < values.max() / _LOG_RATIO:
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
        ratio = values.max() / values.min()
        ticks = (1, 2, 5) if ratio < 100 else (1, 3) if ratio < 1000 else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=ticks, numticks=7))
        notes.append("log scale")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if curve.column in ("throughput", "learning_rate") and values.max() > 0:
        axes.set_ylim(0, 1.06 * values.max())
    if not curve.after:
        axes.set_xlim(0, 1.02 * max(run.taken[along].max(initial=1) for run, _ in runs))
    _label(axes, "step" if by_step else "tokens")
    return Chart(curve.title, ", ".join(notes), svg_of(figure))


def _points(
    curve: Curve, run: Run, clock: Clock, along: str, rows: np.ndarray
) -> tuple[Floats, Floats]:
    if curve.column == "throughput":
        y = run.taken["step_tokens"] / np.where(clock.measured > 0, clock.measured, np.nan)
    else:
        y = run.taken[curve.column]
    rows = rows & np.isfinite(y) & (run.taken["step"] > curve.after)
    x = run.taken[along][rows].astype(float)
    order = np.argsort(x, kind="stable")
    return x[order], y[rows][order]


def _draw(axes: Axes, x: Floats, y: Floats, colour: str, trend: bool) -> None:
    few = extremes(x, y, _BUCKETS)
    if trend:
        axes.plot(x[few], y[few], color=colour, linewidth=0.9, alpha=0.4)
        axes.plot(*medians(x, y, _TREND_BUCKETS), color=colour, linewidth=1.6, zorder=3)
    else:
        marker = "o" if len(x) <= _MOST_DOTS else ""
        axes.plot(x[few], y[few], color=colour, linewidth=1.4, marker=marker, markersize=3.5)


def _label(axes: Axes, unit: str) -> None:
    low, high = axes.get_xlim()
    # Three digits would not tell the ticks of a close-up apart.
    exact = low > high / 2
    axes.grid(axis="y")
    axes.set_xlabel(unit, labelpad=2)
    axes.xaxis.set_major_locator(MaxNLocator(4 if exact else 5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,.0f}" if exact else amount(x)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: _tick(y)))


def _tick(value: float) -> str:
    if value and not 0.01 <= abs(value) < 1e15:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return amount(value, digits=5)
