"""Matplotlib figures as SVG that can stand in a page.

No text from an output is ever drawn, only numbers, so the SVG needs no escaping or redaction.
"""

import io
from contextlib import AbstractContextManager

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

INK, FAINT, RULE = "#1c2430", "#5b6675", "#e3e7ec"
BLUE, AMBER, RED, PURPLE, GREEN = "#2563c9", "#e39b12", "#cf2f2f", "#8347b9", "#1a7f4b"
RUN_COLOURS = (BLUE, "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#b58900", PURPLE, INK)

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "outlast",
    "path.simplify": False,
    "font.size": 12,
    "text.color": INK,
    "axes.edgecolor": RULE,
    "axes.labelcolor": FAINT,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": RULE,
    "xtick.color": RULE,
    "xtick.labelcolor": FAINT,
    "ytick.labelcolor": FAINT,
    "ytick.left": False,
    "lines.solid_capstyle": "round",
}


def house_style() -> AbstractContextManager[None]:
    """Whatever the user's matplotlibrc says."""
    return matplotlib.style.context(["default", _STYLE])


def new_figure(width: int, height: int) -> Figure:
    """At this resolution a point is a CSS pixel."""
    return Figure(figsize=(width / 72, height / 72), dpi=72)


def svg_of(figure: Figure) -> Markup:
    text = io.StringIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    return Markup("<svg" + text.getvalue().partition("<svg")[2])
