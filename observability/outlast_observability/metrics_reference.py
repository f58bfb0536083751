"""Prints docs/metrics.md: `python -m outlast_observability.metrics_reference`."""

from collections.abc import Iterator

from outlast_api.launch import METRICS_PORT
from outlast_observability.exposition import definitions
from outlast_observability.metrics import JOB_LABELS, TABLES

_INTRODUCTION = f"""\
# Metrics

<!-- Generated: python -m outlast_observability.metrics_reference > docs/metrics.md -->

A job's head serves `/metrics` in Prometheus's format: on Kubernetes on port {METRICS_PORT}, and
under `outlast run` on the port that it prints. [The chart](administration.md#monitoring) has
Prometheus scrape the heads and the operator, and installs the [dashboards](dashboards.md) and
[alerts](runbook.md). A name that ends in `_total` is a counter, and any other a gauge. A metric is
absent until it has a value.

- **Labels.** Each series of a job has {", ".join(f"`{label}`" for label in JOB_LABELS)}. The
  namespace is empty under `outlast run`. A `worker` is a node's pod and a `machine` its Kubernetes
  Node. Prometheus's own `instance` and `pod` change with the head, so aggregate them away.
- **Number.** A job has about 90 series, three more for each node that trains, and one for each
  source. They end with its head.
- **Spikes.** The `peak` metrics show every step to a Prometheus that scrapes at least once a
  minute.
- **Lost time** runs from the last step before a fault until a new highest step is finished, less
  one normal step. If the head died, it runs from the last step that it had stored. The time between
  two heads counts only if the job held nodes throughout, so not if it was suspended or queued.
- **Counters** are stored in the output, and the next head carries them on. They show what is
  stored, so they are as far behind as [the history](output.md#history), and do not fall when a head
  dies. While the store is down they move every 30 s, and a head that dies then loses that part.
- **Cost:** see [the benchmark](benchmarks.md#metrics-and-history).
"""


def render() -> str:
    return "\n".join([_INTRODUCTION, *_tables()])


def _tables() -> Iterator[str]:
    for table in TABLES:
        yield from (f"## {table.__doc__}", "", "| Metric | Value |", "|---|---|")
        for metric in definitions(table).values():
            labels = f"{{{', '.join(metric.labels)}}}" if metric.labels else ""
            yield f"| `{metric.name}{labels}` | {metric.description} |"
        yield ""


if __name__ == "__main__":
    print(render(), end="")
