"""`outlast prepare`."""

import typer

from outlast.extras import require_train_extra
from outlast.options import JobFile, OnlyJob, Overrides
from outlast_api.jobfile import load_link
from outlast_api.training_spec import SAMPLE_NAMES


def prepare(job_file: JobFile, overrides: Overrides = None, only: OnlyJob = None) -> None:
    """Check and tokenise a job's data into its output, and train nothing.

    A job does this itself at its first start. Doing it ahead keeps rented GPUs from waiting.
    It also prepares the sources of new phases, while the job goes on.
    """
    link = load_link(job_file, overrides or (), only)
    require_train_extra()
    from outlast_core.output.edits import edited_course, new_sources
    from outlast_core.output.keeping import check_takes_notes
    from outlast_core.output.log import RunLog
    from outlast_runtime.preparation import prepare_output

    spec = link.job.spec
    if (log := RunLog(spec.output)).creation and new_sources(log, spec):
        check_takes_notes(log)
    log = prepare_output(spec, typer.echo, parent_output=link.parent_output)
    training = (log.course if log.finished else edited_course(log, spec)).training
    typer.echo(
        f"{spec.output} is ready for {training.steps:,} steps of "
        f"{training.global_batch_size:,} {SAMPLE_NAMES[spec.objective]}"
    )
