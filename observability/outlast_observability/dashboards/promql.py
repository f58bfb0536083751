"""PromQL that holds when a job's head is replaced.

A new head has other target labels, and may overlap with the old one or follow it after a gap. So
every query reduces the heads to one series first, and none uses `rate` on a job's counters.
"""

from dataclasses import dataclass

from outlast_core.policy.timesheet import FAULTS
from outlast_observability.alerts.states import NAMED
from outlast_observability.exposition import definitions
from outlast_observability.metrics import JOB_LABELS, TABLES, Readings

# Grafana makes it at least a point's width plus a scrape, so no sample falls between two points.
POINT = "$__rate_interval"
RANGE = "$__range"
# How long a job may be without a head, and still have what it lost meanwhile drawn as a bar.
_LONGEST_GAP = "1h"
_METRICS = {
    metric.name.removeprefix(Readings.prefix): metric
    for table in TABLES
    for metric in definitions(table).values()
}


def name(metric: str) -> str:
    """From a name without `outlast_`. Raises KeyError if the table lacks it."""
    return _METRICS[metric].name


def one_of(label: str, *values: str) -> str:
    return f'{label}=~"{"|".join(values)}"'


@dataclass(frozen=True)
class Scope:
    """Some jobs. Results keep the metric's own labels and those in `keep`, and no others."""

    matchers: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()

    def where(self, matcher: str) -> Scope:
        return Scope((*self.matchers, matcher), self.keep)

    def select(self, metric: str) -> str:
        return f"{name(metric)}{{{', '.join(self.matchers)}}}"

    def now(self, metric: str) -> str:
        return self._reduce("max", metric, self.select(metric))

    def highest(self, metric: str, window: str = POINT, offset: str = "") -> str:
        samples = f"{self.select(metric)}[{window}]{offset and f' offset {offset}'}"
        return self._reduce("max", metric, f"max_over_time({samples})")

    def lowest(self, metric: str) -> str:
        return self._reduce("min", metric, f"min_over_time({self.select(metric)}[{POINT}])")

    def mean(self, metric: str, window: str = POINT) -> str:
        """Each head counts for as long as it was scraped."""
        total, count = (
            self._reduce("sum", metric, f"{function}_over_time({self.select(metric)}[{window}])")
            for function in ("sum", "count")
        )
        return f"({total} / {count})"

    def total(self, counter: str) -> str:
        """Over the job's life. It stays when the head is gone."""
        return f"({self.now(counter)} or {self.highest(counter, RANGE)})"

    def rise(self, counter: str) -> str:
        """Since the point before. A dip is not a reset, and the climb out of it is not a rise."""
        after, before = (self.highest(counter, _LONGEST_GAP, ago) for ago in ("", "$__interval"))
        return f"clamp_min({after} - {before}, 0)"

    def sum(self, query: str) -> str:
        return _aggregate("sum", self.keep, query)

    def failures(self) -> str:
        return self.sum(self.total("failures_total"))

    def seconds_lost(self) -> str:
        """To failures."""
        return self.sum(self._faults().total("lost_seconds_total"))

    def gpu_hours_lost(self) -> str:
        return f"{self.seconds_lost()} * {self.mean('gpus', RANGE)} / 3600"

    def state(self, *phases: str) -> str:
        """By phase and reason: the operator's word, or without an operator the head's.

        The operator keeps the last phase of a head that does not answer. Here it is `Unknown`.
        """
        if phases:
            wanted = " or ".join(labelled("vector(1)", "phase", phase) for phase in phases)
            return f"({self.state()} and on (phase) ({wanted}))"
        told = self.select("operator_job_info")
        sources = (
            f'label_replace({told}, "phase", "Unknown", "reason", "HeadNotAnswering")',
            labelled(self.select("operator_job_failure_time_seconds"), "phase", "Failed"),
            self.select("state_info"),
        )
        first = f" or on ({', '.join(JOB_LABELS)}) ".join(sources)
        return _aggregate("group", (*self.keep, "phase", "reason"), first)

    def alerts(self) -> str:
        matchers = ('alertname=~"Outlast.+"', 'alertstate="firing"', *self.matchers)
        labels = (*JOB_LABELS, "alertname", "severity")
        return _aggregate("max", labels, f"ALERTS{{{', '.join(matchers)}}}")

    def blame(self) -> str:
        """When each machine was last at fault, by cause, in Grafana's milliseconds."""
        return f"{self._blamed().highest('interruption_time_seconds', RANGE)} * 1000"

    def times_blamed(self) -> str:
        """Each new value of a machine's time is another failure."""
        times = self._blamed().highest("interruption_time_seconds", "2m")
        return f"(changes({times}[{RANGE}:1m]) or 0 * {self.blame()}) + 1"

    def _faults(self) -> Scope:
        return self.where(one_of("cause", *FAULTS))

    def _blamed(self) -> Scope:
        return self._faults().where('machine!=""')

    def _reduce(self, function: str, metric: str, query: str) -> str:
        return _aggregate(function, (*self.keep, *_METRICS[metric].labels), query)


def _aggregate(function: str, labels: tuple[str, ...], query: str) -> str:
    by = f" by ({', '.join(dict.fromkeys(labels))}) " if labels else ""
    return f"{function}{by}({query})"


def labelled(query: str, label: str, text: str) -> str:
    return f'label_replace({query}, "{label}", "{text}", "", "")'


def or_zero(query: str) -> str:
    return f"{query} or vector(0)"


def or_named(query: str, label: str, text: str) -> str:
    """If the query finds nothing, a 0 with that label."""
    return f"{query} or on () {labelled('vector(0)', label, text)}"


# With `=`, a name is never read as a pattern.
JOB = Scope((NAMED, *(f'{label}="${label}"' for label in JOB_LABELS)))
EACH_JOB = Scope((NAMED, 'job_namespace=~"$namespaces"'), keep=JOB_LABELS)
CLUSTER = Scope()
