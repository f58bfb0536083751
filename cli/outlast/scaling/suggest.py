"""`outlast scaling suggest`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from outlast.options import OnlyJob, Overrides
from outlast.plan import Gpu
from outlast.scaling.shared import AsJson, OwnFits, flops_of, job_file_text
from outlast_api.errors import InputError

_MOST_DAYS = 3650


def suggest(
    flops: Annotated[
        str | None, typer.Option(metavar="C", help="The compute, such as 1e20.")
    ] = None,
    days: Annotated[
        float | None, typer.Option(help="Instead of --flops: how long the GPUs may train.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="How many GPUs there are.")] = None,
    gpu: Gpu = None,
    like: Annotated[
        Path | None,
        typer.Option(metavar="JOB.yaml", help="Take the data, tokenizer and nodes of this job."),
    ] = None,
    fits: OwnFits = None,
    overrides: Overrides = None,
    only: OnlyJob = None,
    as_json: AsJson = False,
) -> None:
    """Print the job that makes the best use of some compute, with the reasons as comments."""
    if (flops is None) == (days is None):
        raise InputError("give either --flops, or --days with --gpus")
    if days is not None and not 0 < days <= _MOST_DAYS:
        raise InputError(f"--days: expected more than 0 and at most {_MOST_DAYS}, not {days:g}")
    from outlast.scaling.advice import comments_of, figures_of, suggestion_for, template_job
    from outlast_core.scaling.own_laws import chosen_laws

    chosen, job = chosen_laws(fits or ()), template_job(like, overrides or (), only)
    budget = None if flops is None else flops_of(flops)
    found = suggestion_for(job, chosen.laws, budget, days, gpus, gpu, keeps_nodes=bool(like))
    figures = figures_of(found, chosen)
    for warning in figures["warnings"]:
        typer.echo(f"warning: {warning}", err=True)
    if as_json:
        print(json.dumps(figures))
    else:
        print(comments_of(figures, bool(like)) + job_file_text([figures["job"]]), end="")
