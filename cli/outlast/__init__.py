"""The `outlast` command, and the Python client for jobs on Kubernetes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlast.client import Client
    from outlast.errors import (
        ClusterUnavailableError,
        ForbiddenError,
        JobDeletedError,
        JobEndedError,
        JobNotFoundError,
        WaitTimeoutError,
    )
    from outlast.job_info import JobInfo
    from outlast_api.errors import InputError, OutlastError
    from outlast_api.log_lines import LogLine
    from outlast_api.status import JobStatus

__all__ = [
    "Client",
    "ClusterUnavailableError",
    "ForbiddenError",
    "InputError",
    "JobDeletedError",
    "JobEndedError",
    "JobInfo",
    "JobNotFoundError",
    "JobStatus",
    "LogLine",
    "OutlastError",
    "WaitTimeoutError",
]

_HOMES = {
    "Client": "outlast.client",
    "JobInfo": "outlast.job_info",
    "JobStatus": "outlast_api.status",
    "LogLine": "outlast_api.log_lines",
}


def __getattr__(name: str) -> Any:
    """Most commands need no Kubernetes library, and start faster without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "outlast.errors")), name)
