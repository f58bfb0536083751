"""Everything between a spec and its first attempt. A job is resolved once, at its first start."""

from collections.abc import Callable

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.pod_spec import PodsSpec
from outlast_core import storage
from outlast_core.data.changes import check_unchanged
from outlast_core.output.checks import check_same_job, check_writable, is_complete
from outlast_core.output.log import Creation, RunLog
from outlast_core.planning.resolve import resolve_job
from outlast_corpus.prepare import prepare_data


def prepare_output(
    spec: JobSpec, progress: Callable[[str], None], checkpoint_seen: int | None = None
) -> RunLog:
    """Raises InputError, and then has changed nothing that the output held."""
    try:
        log = RunLog(spec.output)
        check_same_job(log, spec, checkpoint_seen)
        if is_complete(log):
            return log
        check_writable(spec.output)
        if log.creation:
            check_unchanged(log.job.data, spec.output)
        else:
            job = resolve_job(spec, prepare_data(spec, progress))
            # A pod template may hold secrets.
            log.append(Creation(spec=spec.model_copy(update={"pods": PodsSpec()}), job=job))
        return log
    except storage.StoreUnavailableError as error:
        on_disk = storage.is_local(spec.output) and str(error).startswith(spec.output)
        # A job that has trained must not fail for an outage that meets a new head.
        if (error.refused or on_disk) and not checkpoint_seen:
            raise unusable(spec, error) from None
        raise


def unusable(spec: JobSpec, error: Exception) -> InputError:
    field = "spec.output" if str(error).startswith(spec.output) else "spec.data"
    return InputError(f"{field}: cannot use {error}")
