"""Everything between a spec and its first attempt. A job is resolved once, at its first start."""

from collections.abc import Callable

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.model_spec import PUBLISHED_PRESETS
from outlast_api.pod_spec import PodsSpec
from outlast_api.redaction import Redactor
from outlast_core import storage
from outlast_core.data.changes import check_unchanged
from outlast_core.output.checks import check_same_job, check_writable, is_complete
from outlast_core.output.log import Creation, RunLog
from outlast_core.output.parents import check_same_parent, parent_at
from outlast_core.planning.origin import pin_origin
from outlast_core.planning.resolve import check_given_model, resolve_job
from outlast_corpus.prepare import prepare_data


def prepare_output(
    spec: JobSpec,
    progress: Callable[[str], None],
    checkpoint_seen: int | None = None,
    parent_output: str | None = None,
) -> RunLog:
    """Raises InputError, and then has changed nothing that the output held.

    `parent_output` is the output of the job that `model.fromJob` names.
    """
    try:
        log = RunLog(spec.output)
        check_same_job(log, spec, checkpoint_seen)
        # A new head of a job that has its own checkpoint goes on, whatever became of the parent.
        if parent_output and not checkpoint_seen:
            check_same_parent(log, parent_output)
        if is_complete(log):
            return log
        check_writable(spec.output)
        if log.creation:
            check_unchanged(log.job.data, spec.output)
        else:
            log.append(_creation(spec, progress, parent_output))
        return log
    except storage.StoreUnavailableError as error:
        on_disk = storage.is_local(spec.output) and str(error).startswith(spec.output)
        # A job that has trained must not fail for an outage that meets a new head.
        if (error.refused or on_disk) and not checkpoint_seen:
            raise unusable(spec, error, parent_output) from None
        raise


def _creation(
    spec: JobSpec, progress: Callable[[str], None], parent_output: str | None
) -> Creation:
    for field, uri in spec.locations():
        # Only for a new output, since one that holds such a URI must still resume.
        if "://" in uri and (masked := Redactor({})(uri)) != uri:
            raise InputError(
                f"{field}: {masked} holds a secret, which would be stored in the output; "
                "give it in a variable instead, such as FSSPEC_SFTP_PASSWORD"
            )
    if spec.objective != "pretrain" and spec.model.preset in PUBLISHED_PRESETS:
        raise InputError(
            "spec.model.preset: a preset has random weights; to fine-tune the published model, "
            f"give spec.model.weights: hf://deepseek-ai/{spec.model.preset}-base"
        )
    if origin := pin_origin(spec, parent_output):
        # Before hours go into the data.
        check_given_model(spec, origin.model)
    job = resolve_job(spec, prepare_data(spec, progress, origin), origin)
    return Creation(
        # A pod template may hold secrets.
        spec=spec.model_copy(update={"pods": PodsSpec()}),
        job=job,
        parent=parent_at(parent_output) if parent_output else None,
    )


def unusable(spec: JobSpec, error: Exception, parent_output: str | None = None) -> InputError:
    fields = {spec.output: "output", spec.model.weights: "model.weights"}
    fields[parent_output] = "model.fromJob"
    uris = [uri for uri in fields if uri and str(error).startswith(uri)]
    return InputError(f"spec.{fields[max(uris, key=len)] if uris else 'data'}: cannot use {error}")
