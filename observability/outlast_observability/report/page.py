"""Puts the page together."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath

import jinja2
from markupsafe import Markup

from outlast_api.errors import InputError
from outlast_api.redaction import redact
from outlast_observability.report import words
from outlast_observability.report.clock import UNCOUNTED, Use
from outlast_observability.report.curves import charts_of
from outlast_observability.report.drawing import RUN_COLOURS, house_style
from outlast_observability.report.run import read_run
from outlast_observability.report.summary import Summary
from outlast_observability.report.timeline import timeline_of

_USES: dict[Use, str] = {
    "useful": "Useful steps",
    "repeated": "Repeated steps",
    "restarts": "Restarts",
    "pauses": "Pauses",
    "ends": "Start and export",
    "stopped": "Stopped",
    "unrecorded": "Missing from the history",
}
# SVG scales its text with it, so each class of screen gets a drawing of its own.
_TIMELINE_WIDTHS = {"wide": 1120, "medium": 700, "narrow": 350}


def summaries_of(outputs: Sequence[str], now: float) -> list[Summary]:
    if len(outputs := list(dict.fromkeys(outputs))) > len(RUN_COLOURS):
        raise InputError(f"a report compares at most {len(RUN_COLOURS)} outputs")
    runs, ends = list(map(read_run, outputs)), _ends_of(outputs)
    names = [run.job_name or end for run, end in zip(runs, ends, strict=True)]
    named = zip(names if len(set(names)) == len(runs) else ends, runs, strict=True)
    return [Summary(name, run, now) for name, run in named]


def page_of(summaries: Sequence[Summary]) -> str:
    with house_style():
        charts = charts_of([(each.run, each.clock) for each in summaries])
        timelines = [_timelines_of(each) for each in summaries]
    return _template().render(
        summaries=summaries,
        charts=charts,
        timelines=timelines,
        colours=RUN_COLOURS,
        uses=_USES,
        uncounted=UNCOUNTED,
    )


def _timelines_of(summary: Summary) -> dict[str, Markup]:
    return {
        screen: timeline_of(summary.run, summary.clock, summary.interruptions, width)
        for screen, width in _TIMELINE_WIDTHS.items()
        if summary.run.attempts
    }


def _ends_of(outputs: Sequence[str]) -> list[str]:
    """As little of their ends as tells them apart."""
    places = [redact(each if "://" in each else os.path.abspath(each)) for each in outputs]
    paths = [PurePosixPath(place).parts for place in places]
    for length in range(1, max(map(len, paths))):
        if len(set(names := ["/".join(path[-length:]) for path in paths])) == len(paths):
            return names
    return places


def _without_secrets(value: object) -> object:
    """Every value passes here on its way into the page, before it is escaped."""
    return redact(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("outlast_observability.report"),
        autoescape=True,
        finalize=_without_secrets,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for word in words.duration, words.amount, words.number, words.percent, words.moment:
        environment.filters[word.__name__] = word
    environment.filters["counted"] = words.count
    return environment.get_template("page.html")
