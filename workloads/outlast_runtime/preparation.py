"""Everything between a spec and its first attempt. A job is resolved once, at its first start."""

from collections.abc import Callable, Iterable

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.model_spec import PUBLISHED_PRESETS
from outlast_api.pod_spec import PodsSpec
from outlast_api.redaction import Redactor
from outlast_core import storage
from outlast_core.data.changes import check_unchanged
from outlast_core.data.prepared import PreparedData
from outlast_core.output.checks import check_same_job, check_writable, is_complete
from outlast_core.output.edits import add_sources, check_edit, new_sources
from outlast_core.output.log import Creation, RunLog
from outlast_core.output.parents import check_same_parent, parent_at
from outlast_core.planning.course import on_course
from outlast_core.planning.origin import pin_origin
from outlast_core.planning.resolve import check_given_model, resolve_job
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.source_keys import named, training_sources, with_keys
from outlast_corpus.further import prepare_further
from outlast_corpus.prepare import prepare_data
from outlast_corpus.sources import list_sources
from outlast_runtime.branching import branch_job, copy_checkpoint


def prepare_output(
    spec: JobSpec,
    progress: Callable[[str], None],
    checkpoint_seen: int | None = None,
    parent_output: str | None = None,
    edited_at: int | None = None,
) -> RunLog:
    """Raises InputError, and then has changed nothing that the output held.

    `parent_output` is the output of the job that `model.fromJob` names. An edit of the training is
    checked and its sources are prepared, but it counts only after `record_edit`.
    """
    try:
        log = RunLog(spec.output)
        check_same_job(log, spec, checkpoint_seen)
        check_edit(log, spec, edited_at)
        # A new head of a job that has its own checkpoint goes on, whatever became of the parent.
        if parent_output and not checkpoint_seen:
            check_same_parent(log, parent_output)
        if is_complete(log):
            return log
        check_writable(spec.output)
        if log.creation:
            check_unchanged(_still_needed(log, spec), spec.output)
            _prepare_edit(log, spec, progress)
        else:
            log.append(_creation(spec, progress, parent_output))
        if log.course.branch and not log.first_saved_step:
            copy_checkpoint(log, log.course.branch, progress)
        return log
    except storage.StoreUnavailableError as error:
        on_disk = storage.is_local(spec.output) and str(error).startswith(spec.output)
        # A job that has trained must not fail for an outage that meets a new head.
        if (error.refused or on_disk) and not checkpoint_seen:
            raise unusable(spec, error, parent_output) from None
        raise


def _still_needed(log: RunLog, spec: JobSpec) -> PreparedData:
    """An edit may drop a phase because its source has turned out to be bad."""
    data, wanted = log.course.data, training_sources(spec)
    sources = [source for source in data.sources if not source.later or source.key in wanted]
    return data.model_copy(update={"sources": sources})


def _prepare_edit(log: RunLog, spec: JobSpec, progress: Callable[[str], None]) -> None:
    if wanted := new_sources(log, spec):
        _check_no_secrets((f"{path}.uri", source.uri) for path, source in wanted.values())
        add_sources(log, prepare_further(wanted, spec, log.course, spec.output, progress))


def _check_no_secrets(locations: Iterable[tuple[str, str]]) -> None:
    """Only of those that are new to the output, since one that holds such a URI must resume."""
    for field, uri in locations:
        if "://" in uri and (masked := Redactor({})(uri)) != uri:
            raise InputError(
                f"{field}: {masked} holds a secret, which would be stored in the output; "
                "give it in a variable instead, such as FSSPEC_SFTP_PASSWORD"
            )


def _creation(
    spec: JobSpec, progress: Callable[[str], None], parent_output: str | None
) -> Creation:
    _check_no_secrets(spec.locations())
    return Creation(
        # A pod template may hold secrets.
        spec=spec.model_copy(update={"pods": PodsSpec()}),
        job=new_job(spec, progress, parent_output),
        parent=parent_at(parent_output) if parent_output else None,
    )


def new_job(
    spec: JobSpec, progress: Callable[[str], None], parent_output: str | None
) -> ResolvedJob:
    """Writes the output's tokens and tokenizer, and no log."""
    if point := spec.model.from_checkpoint:
        return branch_job(spec, point, progress)
    if spec.objective != "pretrain" and spec.model.preset in PUBLISHED_PRESETS:
        raise InputError(
            "spec.model.preset: a preset has random weights; to fine-tune the published model, "
            f"give spec.model.weights: hf://deepseek-ai/{spec.model.preset}-base"
        )
    first = named("spec.data.sources", spec.data.sources)
    later = {key: each for key, each in training_sources(spec).items() if key not in first}
    # These two come before hours go into the data.
    if origin := pin_origin(spec, parent_output):
        check_given_model(spec, origin.model)
    list_sources(spec, lambda _: None, later.values())
    job = resolve_job(spec, with_keys(prepare_data(spec, progress, origin), spec), origin)
    return on_course(spec, job, prepare_further(later, spec, job, spec.output, progress))


def unusable(spec: JobSpec, error: Exception, parent_output: str | None = None) -> InputError:
    fields = {spec.output: "output", spec.model.weights: "model.weights"}
    fields[parent_output] = "model.fromJob"
    if spec.model.from_checkpoint:
        fields[spec.model.from_checkpoint.output] = "model.fromCheckpoint"
    uris = [uri for uri in fields if uri and str(error).startswith(uri)]
    return InputError(f"spec.{fields[max(uris, key=len)] if uris else 'data'}: cannot use {error}")
