"""The one table of a job's metrics."""

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from outlast_api.schema import Record

CONTENT_TYPE = CONTENT_TYPE_LATEST


class Readings(Record):
    """Each field is the gauge `outlast_<name>`, which is absent while the field is None."""

    step: int
    """The last finished step."""
    nodes: int
    """Nodes that train now."""
    loss: float | None
    """Training loss of the last step, in nats for each token."""
    validation_loss: float | None
    """The latest validation loss."""
    gradient_norm: float | None
    """Global gradient norm of the last step, before clipping."""
    learning_rate: float | None
    """Learning rate of the last step."""
    tokens_per_second: float | None
    """Throughput over the last ten steps, and 0 between attempts."""
    checkpoint_step: int | None
    """The step of the newest checkpoint."""
    checkpoint_age_seconds: float | None
    """Time since the newest checkpoint was committed, or else since the first step."""


def render(readings: Readings) -> bytes:
    registry = CollectorRegistry()
    for name, value in readings:
        if value is not None:
            description = Readings.model_fields[name].description or ""
            Gauge(f"outlast_{name}", description, registry=registry).set(value)
    return generate_latest(registry)
