"""A run against the wall clock: its nodes, layouts, failures, rollbacks and checkpoints."""

from datetime import UTC
from itertools import groupby

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.dates import HOURLY, MINUTELY, SECONDLY, AutoDateLocator, ConciseDateFormatter

from outlast_core.output.log import Commit, Rollback
from outlast_observability.report import drawing
from outlast_observability.report.clock import Clock
from outlast_observability.report.interruptions import Interruption
from outlast_observability.report.run import Run
from outlast_observability.report.steps import Floats
from outlast_observability.report.thinning import spaced

_DAY = 86400.0
"""Matplotlib's dates are days since 1970."""
_MARGIN, _LANE = 98, 21
_SHADES = ("#dfe4ea", "#f3e3c3", "#d3ebdd", "#e6daf2", "#d2e8f0")
_LETTER_WIDTH = 6.6


def timeline_of(run: Run, clock: Clock, interruptions: list[Interruption], width: int) -> Markup:
    def times(*kinds: str) -> list[float]:
        return [each.time for each in interruptions if each.cause.kind in kinds]

    lanes = [
        ("Failures", times("failure"), "X", drawing.RED),
        ("Rollbacks", run.log.times(Rollback), "<", drawing.PURPLE),
        ("Other restarts", times("planned", "unknown"), "o", drawing.FAINT),
        ("Checkpoints", run.log.times(Commit), "|", drawing.GREEN),
    ]
    lanes = [lane for lane in lanes if lane[1] or lane[0] in ("Failures", "Checkpoints")]
    end = max([clock.ended_at[-1], clock.start + 5, *(max(at) for _, at, _, _ in lanes if at)])
    plot_width = width - _MARGIN - 24
    pixel = (end - clock.start) / plot_width

    lanes_height = _LANE * (len(lanes) + 1)
    height = lanes_height + 116
    figure = drawing.new_figure(width, height)
    left, across = _MARGIN / width, plot_width / width
    below = figure.add_axes((left, 38 / height, across, lanes_height / height))
    above = figure.add_axes((left, (lanes_height + 42) / height, across, 68 / height), sharex=below)
    _draw_nodes(above, run, clock, np.linspace(clock.start, end, 2 * plot_width))
    _draw_layouts(below, run, clock, pixel)
    for place, (_, at, marker, colour) in enumerate(lanes, start=1):
        x = spaced(np.array(at), 3 * pixel) / _DAY
        size = 9 if len(x) < plot_width / 20 or marker == "|" else 6
        edge = 1.2 if marker == "|" else 0
        below.plot(x, [place] * len(x), marker, color=colour, ms=size, mew=edge, clip_on=False)
    below.set_yticks(range(len(lanes) + 1), ["Layout", *(lane[0] for lane in lanes)])
    below.set_ylim(len(lanes) + 0.5, -0.5)
    below.set_xlim(clock.start / _DAY, end / _DAY)
    _label_times(below, most=max(plot_width // 70, 4))
    return drawing.svg_of(figure)


def _span(clock: Clock, rows: slice) -> tuple[float, float]:
    return clock.ended_at[rows.start] - clock.work[rows.start], clock.ended_at[rows.stop - 1]


def _draw_nodes(axes: Axes, run: Run, clock: Clock, edges: Floats) -> None:
    """Sampled, so that a thousand attempts cost no more than a few."""
    begins, ends = np.array([_span(clock, attempt) for attempt in run.attempts]).T
    nodes = run.taken["nodes"][[attempt.start for attempt in run.attempts]]
    middles = (edges[:-1] + edges[1:]) / 2
    current = np.searchsorted(ends, middles).clip(max=len(ends) - 1)
    heights = nodes[current] * ((begins[current] <= middles) & (middles <= ends[current]))
    changes = np.flatnonzero(np.diff(heights, prepend=-1))
    corners = np.append(edges[changes], edges[-1]) / _DAY
    axes.stairs(heights[changes], corners, fill=True, fc="#cfdef7", ec=drawing.BLUE, lw=0.8)
    most = int(nodes.max())
    axes.set_ylim(0, 1.05 * most)
    axes.set_yticks(range(most + 1) if most <= 3 else [0, most // 2, most])
    axes.set_ylabel("Nodes", rotation=0, ha="right", va="center", labelpad=10)
    axes.grid(axis="y")
    axes.tick_params(bottom=False, labelbottom=False)


def _draw_layouts(axes: Axes, run: Run, clock: Clock, pixel: float) -> None:
    def layout(attempt: slice) -> tuple[int, ...]:
        return tuple(run.taken[key][attempt.start] for key in ("dp", "tp", "pp"))

    bars, shades = [], dict[tuple[int, ...], str]()
    for (dp, tp, pp), group in groupby(run.attempts, layout):
        attempts = list(group)
        begin, end = _span(clock, slice(attempts[0].start, attempts[-1].stop))
        shade = shades.setdefault((dp, tp, pp), _SHADES[len(shades) % len(_SHADES)])
        if (room := (end - begin) / pixel) >= 1:
            bars.append(((begin / _DAY, (end - begin) / _DAY), shade))
        labels = f"DP {dp}, TP {tp}, PP {pp}", f"{dp}×{tp}×{pp}"
        if label := next((text for text in labels if _LETTER_WIDTH * len(text) + 8 < room), None):
            axes.text((begin + end) / 2 / _DAY, 0.04, label, ha="center", va="center", size=11)
    if bars:
        spans, colours = zip(*bars, strict=True)
        axes.broken_barh(spans, (-0.42, 0.84), facecolors=colours)


def _label_times(axes: Axes, most: int) -> None:
    locator = AutoDateLocator(UTC, minticks=2 if most < 8 else 4, maxticks=most)
    # With room for so few ticks, some spans would otherwise find no interval.
    for unit, whole in (SECONDLY, 60), (MINUTELY, 60), (HOURLY, 24):
        locator.intervald[unit].append(whole)
    formats = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M:%S"]
    zeros = ["", "%Y", "%b %d", "%b %d", "%H:%M", "%H:%M:%S"]
    offsets = ["", "%Y", "%Y", *["%Y-%m-%d, UTC"] * 3]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, UTC, formats, offsets, zeros))
