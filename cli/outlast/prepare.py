"""`outlast prepare`."""

import typer

from outlast.extras import require_train_extra
from outlast.options import JobFile, Overrides
from outlast_api.jobfile import load_job


def prepare(job_file: JobFile, overrides: Overrides = None) -> None:
    """Check and tokenise a job's data into its output, and train nothing.

    A job does this itself at its first start. Doing it ahead keeps rented GPUs from waiting.
    """
    spec = load_job(job_file, overrides or ()).spec
    require_train_extra()
    from outlast_runtime.preparation import prepare_output

    training = prepare_output(spec, typer.echo).job.training
    typer.echo(
        f"{spec.output} is ready for {training.steps:,} steps of "
        f"{training.global_batch_size:,} sequences"
    )
