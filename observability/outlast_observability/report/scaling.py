"""The picture of a fit: its IsoFLOP curves, and each law with its points and its interval."""

import io
import math

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from outlast_core.scaling.fit import Fit
from outlast_core.scaling.regression import FittedLaw
from outlast_observability.report.drawing import BLUE, RED, house_style, new_figure

_WIDTH, _HEIGHT = 420, 300
_BEYOND = 10
"""Each law is drawn on to so many times its largest budget."""


def plot_of(fit: Fit, file_format: str) -> bytes:
    panels, content = len(fit.laws) + bool(fit.curves), io.BytesIO()
    columns, rows = min(panels, 2), math.ceil(panels / 2)
    with house_style():
        figure = new_figure(columns * _WIDTH, rows * _HEIGHT)
        figure.set_layout_engine("constrained")
        places = (figure.add_subplot(rows, columns, number + 1) for number in range(panels))
        if fit.curves:
            _draw_curves(next(places), fit)
        for (name, law), axes in zip(fit.laws.items(), places, strict=True):
            _draw_law(axes, name, law)
        figure.savefig(content, format=file_format, dpi=144)
    return content.getvalue()


def _draw_curves(axes: Axes, fit: Fit) -> None:
    colours = matplotlib.colormaps["viridis"](np.linspace(0.85, 0, len(fit.curves)))
    for curve, colour in zip(fit.curves, colours, strict=True):
        axes.plot(*zip(*curve.points, strict=True), "o-", color=colour, markersize=3, linewidth=1)
    if fit.size and fit.loss:
        minima = ([value for _, value in law.points] for law in (fit.size, fit.loss))
        axes.plot(*minima, "x", color=RED)
    title = f"Budgets of {fit.curves[0].flops:.3g} to {fit.curves[-1].flops:.3g} FLOPs"
    axes.set(xscale="log", xlabel=fit.size_name, ylabel=fit.loss_name, title=title)
    axes.grid()


def _draw_law(axes: Axes, name: str, law: FittedLaw) -> None:
    least, most = law.power.fitted
    computes = np.geomspace(least, _BEYOND * most).tolist()
    axes.plot(computes, [law.at(compute) for compute in computes], color=BLUE)
    axes.plot(*zip(*law.points, strict=True), "x", color=RED)
    title = "Exponent {:.3f} ({:.3f} to {:.3f})".format(law.exponent, *law.exponent_interval)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs", ylabel=name, title=title)
    # A wide interval must not flatten the points.
    low, high = axes.get_ylim()
    band = np.array([law.interval_at(compute) for compute in computes])
    axes.fill_between(computes, band[:, 0], band[:, 1], color=BLUE, alpha=0.15, linewidth=0)
    axes.set_ylim(low, high)
    if 0.1 < low < high < 100:
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else LogFormatter())
    axes.grid()
