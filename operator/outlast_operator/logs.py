"""The operator's log: JSON lines, which name their job as the metrics do."""

import logging

import kopf

from outlast_observability.metrics import JOB_LABELS
from outlast_operator.identity import Identity


def configure_logs() -> None:
    kopf.configure(log_format=kopf.LogFormat.JSON)
    logging.captureWarnings(True)
    for name in "kopf.objects", "aiohttp.access":  # or they log every watch event and probe
        logging.getLogger(name).setLevel(logging.WARNING)


def job_logger(identity: Identity) -> logging.LoggerAdapter[logging.Logger]:
    fields = dict(zip(JOB_LABELS, identity.metric_labels, strict=True))
    return logging.LoggerAdapter(logging.getLogger(__package__), fields)
