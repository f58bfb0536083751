"""The kinds of panel, in one style."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from grafana_foundation_sdk.builders import bargauge, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders.dashboard import DashboardLink, FieldColor, ThresholdsConfig
from grafana_foundation_sdk.models import common, dashboard
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.table import Options as TableOptions

DATASOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")

type Panel = stat.Panel | timeseries.Panel | bargauge.Panel | table.Panel
type Levels = Sequence[tuple[float | None, str]]
"""Colours, each with the value at which it starts."""

PLAIN: Levels = ((None, "text"),)


def worse_above(warning: float, alarm: float) -> Levels:
    return (None, "green"), (warning, "orange"), (alarm, "red")


def worse_below(warning: float, alarm: float) -> Levels:
    return (None, "red"), (alarm, "orange"), (warning, "green")


def figure(
    title: str, about: str, query: str, unit: str, levels: Levels = PLAIN, label: str = ""
) -> stat.Panel:
    """One number, as of the end of the time range."""
    return (
        _titled(stat.Panel(), title, about)
        .span(4)
        .height(4)
        .with_target(_target("A", query, label or title).instant())
        .unit(unit)
        .thresholds(_thresholds(levels))
        .mappings([_missing_is_grey()])
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(common.BigValueGraphMode.NONE)
        .color_mode(
            common.BigValueColorMode.VALUE
            if levels is PLAIN
            else common.BigValueColorMode.BACKGROUND_SOLID
        )
        .text_mode(
            common.BigValueTextMode.VALUE_AND_NAME if label else common.BigValueTextMode.VALUE
        )
    )


def graph(title: str, about: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """`lines` has a query for each legend."""
    return (
        _titled(timeseries.Panel(), title, about)
        .span(8)
        .height(8)
        .targets([_target(chr(65 + at), lines[key], key).range() for at, key in enumerate(lines)])
        .unit(unit)
        .legend(options.VizLegendOptions().show_legend(True))
        .tooltip(
            options.VizTooltipOptions()
            .mode(common.TooltipDisplayMode.MULTI)
            .sort(common.SortOrder.DESCENDING)
        )
    )


def crowd(title: str, about: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """For hundreds of lines, of which the highest matter."""
    legend = options.VizLegendOptions().show_legend(True).calcs(["max"]).sort_by("Max")
    return (
        graph(title, about, unit, lines)
        .legend(legend.sort_desc(True).display_mode(common.LegendDisplayMode.TABLE))
        .tooltip(options.VizTooltipOptions().mode(common.TooltipDisplayMode.SINGLE))
    )


def stack(title: str, about: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    stacking = options.StackingConfig().mode(common.StackingMode.NORMAL)
    return graph(title, about, unit, lines).stacking(stacking).fill_opacity(60).min(0)


def bars(title: str, about: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """For what happened in each stretch of time."""
    panel = stack(title, about, unit, lines).draw_style(common.GraphDrawStyle.BARS)
    return panel.bar_alignment(common.BarAlignment.BEFORE).max_data_points(120)


def ranking(title: str, about: str, query: str, unit: str, label: str) -> bargauge.Panel:
    return (
        _titled(bargauge.Panel(), title, about)
        .span(8)
        .height(8)
        .with_target(_target("A", f"sort_desc({query})", label).instant())
        .unit(unit)
        .min(0)
        .color_scheme(FieldColor().mode(dashboard.FieldColorModeId.FIXED).fixed_color("blue"))
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .orientation(common.VizOrientation.HORIZONTAL)
        .display_mode(common.BarGaugeDisplayMode.BASIC)
    )


class Column(NamedTuple):
    title: str
    query: str
    unit: str | None = "none"
    """None for a query that only gives labels."""
    levels: Levels = PLAIN


def listing(
    title: str,
    about: str,
    labels: Mapping[str, str],
    columns: Sequence[Column],
    worst_first: str = "",
    links: Sequence[DashboardLink] = (),
) -> table.Panel:
    """A row for each set of labels. `labels` has their headings; `links` go on a job's name."""
    # The data source names a query's column after it only if there are several.
    fields = {f"Value #{each.title}" if len(columns) > 1 else "Value": each for each in columns}
    hidden = ["Time", *(field for field, each in fields.items() if each.unit is None)]
    arrangement = {
        "excludeByName": dict.fromkeys(hidden, True),
        "indexByName": {field: at for at, field in enumerate([*labels, *fields])},
    }
    panel = (
        _titled(table.Panel(), title, about)
        .span(12)
        .height(8)
        .cell_options(common.TableAutoCellOptions())
        .with_transformation(dashboard.DataTransformerConfig("merge", options={}))
        .with_transformation(dashboard.DataTransformerConfig("organize", options=arrangement))
    )
    # The SDK still gives a table this option, which Grafana has dropped.
    cast(TableOptions, panel.build().options).footer = None
    for label, heading in labels.items():
        linked = [link.build() for link in links if label == "job_name"]
        override(panel, label, {"displayName": heading, "links": linked})
    for field, column in fields.items():
        target = _target(column.title, column.query, "").instant()
        panel.with_target(target.format(PromQueryFormat.TABLE))
        if column.unit:
            override(panel, field, _look(column))
    if worst_first:
        panel.sort_by([options.TableSortByFieldState().display_name(worst_first).desc(True)])
    return panel


def override(panel: Panel, field: str, properties: Mapping[str, Any]) -> None:
    panel.override_by_name(
        field, [dashboard.DynamicConfigValue(key, value) for key, value in properties.items()]
    )


def coloured(colours: Mapping[str, str]) -> dashboard.ValueMap:
    return dashboard.ValueMap(
        {text: dashboard.ValueMappingResult(color=colour) for text, colour in colours.items()}
    )


def _look(column: Column) -> dict[str, Any]:
    return {
        "displayName": column.title,
        "unit": column.unit,
        "thresholds": _thresholds(column.levels).build(),
        "mappings": [_missing_is_grey()],
        "custom.cellOptions": {"type": "color-text"},
    }


def _missing_is_grey() -> dashboard.SpecialValueMap:
    """Or a job with no head would take the lowest level's colour, which is often green."""
    return dashboard.SpecialValueMap(
        dashboard.DashboardSpecialValueMapOptions(
            dashboard.SpecialValueMatch.NULL_AND_NAN,
            dashboard.ValueMappingResult(text="-", color="#808080"),
        )
    )


def _titled[P: Panel](panel: P, title: str, about: str) -> P:
    panel.title(title).description(about).datasource(DATASOURCE)
    return panel


def _target(ref: str, query: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ref).expr(query).legend_format(legend)


def _thresholds(levels: Levels) -> ThresholdsConfig:
    steps = [dashboard.Threshold(value, colour) for value, colour in levels]
    return ThresholdsConfig().mode(dashboard.ThresholdsMode.ABSOLUTE).steps(steps)
