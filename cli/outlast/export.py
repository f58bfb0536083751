"""`outlast export`."""

from typing import Annotated

import typer

from outlast.extras import require_train_extra
from outlast_api.errors import InputError
from outlast_api.training_spec import Precision
from outlast_core import storage


def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A job's output, or one of the folders in its checkpoints/."
        ),
    ],
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="A new or empty folder, as a path or URI.")
    ],
    step: Annotated[
        int | None, typer.Option(min=0, help="The checkpoint's step. Default: the newest.")
    ] = None,
    precision: Annotated[Precision | None, typer.Option(help="Default: that of training.")] = None,
) -> None:
    """Write a checkpoint as a folder that transformers and vLLM load."""
    require_train_extra()
    from outlast_core.data.files import first_reading
    from outlast_core.weights.outputs import find_checkpoint

    with first_reading("SOURCE"):
        output, job, checkpoint = find_checkpoint(source, step)
    with first_reading("DESTINATION"):
        if storage.names(destination) or _is_file(destination):
            raise InputError(f"{destination} is not empty; remove it, or name a new folder")
    from outlast_train.model.export import export_model

    training = job.training.model_copy(update={"precision": precision or job.training.precision})
    job = job.model_copy(update={"training": training})
    try:
        export_model(job, output, checkpoint.uri(output), folder=destination)
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or error} does not exist") from None
    typer.echo(f"{destination} holds step {checkpoint.step:,} in {training.precision}")


def _is_file(uri: str) -> bool:
    files, path = storage.locate(uri)
    with storage.reaching(uri):
        return bool(files.isfile(path))
