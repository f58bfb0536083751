"""`spec.pods`: what only a job on Kubernetes needs."""

from outlast_api.schema import Section, Text


class PodsSpec(Section):
    """The job's pods on Kubernetes. `outlast run` ignores this."""

    image: Text | None = None
    """The training image. Default: the chart's."""
