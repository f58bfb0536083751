"""What the client raises, and the exit status that each gives a command."""

from outlast_api.errors import InputError as InputError
from outlast_api.errors import OutlastError as OutlastError


class JobNotFoundError(InputError):
    """The namespace has no such job."""


class ForbiddenError(InputError):
    """The cluster does not accept the user's credentials, or they do not allow the request."""


class JobEndedError(OutlastError):
    """The job has ended, and not as was waited for."""


class WaitTimeoutError(OutlastError, TimeoutError):
    """The time to wait is up. The job goes on."""


class JobDeletedError(OutlastError):
    """The job was deleted while it was being followed."""


class ClusterUnavailableError(OutlastError):
    """The API server did not answer, or answered with an error that may pass."""


def exit_status(error: OutlastError) -> int:
    statuses = {InputError: 2, WaitTimeoutError: 3, JobDeletedError: 4, ClusterUnavailableError: 5}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 1)
