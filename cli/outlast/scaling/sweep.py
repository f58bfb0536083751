"""`outlast scaling sweep`."""

from typing import Annotated, Literal

import typer

from outlast.options import JobFile, OnlyJob, Overrides
from outlast.scaling.shared import OwnFits, flops_of, job_file_text
from outlast_api.jobfile import load_link


def sweep(
    job_file: JobFile,
    flops: Annotated[
        list[str], typer.Option(metavar="C,C,...", help="The budgets, such as 1e17,3e17,1e18.")
    ],
    grid: Annotated[
        Literal["isoflop", "batch-rate"],
        typer.Option(help="Vary the model's size, or the batch size and the learning rate."),
    ] = "isoflop",
    points: Annotated[
        int, typer.Option(min=1, max=12, help="Values along each axis, each twice the last.")
    ] = 5,
    shift: Annotated[
        int, typer.Option(min=-12, max=12, help="Move the grid by so many doublings.")
    ] = 0,
    branch: Annotated[
        bool, typer.Option(help="Start longer runs from the checkpoints of shorter ones.")
    ] = True,
    fits: OwnFits = None,
    overrides: Overrides = None,
    only: OnlyJob = None,
) -> None:
    """Print the jobs of a sweep, with the data, tokenizer and nodes of JOB.yaml.

    Each gets a folder in that job's output. Run the file with `outlast run`, or apply it.
    """
    from outlast_core.scaling.own_laws import chosen_laws
    from outlast_core.scaling.sweep import Grid, jobs_of

    job = load_link(job_file, overrides or (), only).job
    budgets = [flops_of(each) for listed in flops for each in listed.split(",")]
    axes = Grid(job, budgets, points, shift, chosen_laws(fits or ()).laws)
    jobs = jobs_of(job, axes.isoflop() if grid == "isoflop" else axes.settings(), branch)
    print(job_file_text(each.resource for each in jobs), end="")
    whole, shared = sum(each.flops for each in jobs), sum(each.shared_flops for each in jobs)
    typer.echo(
        f"Jobs: {len(jobs)}. Waves: {jobs[-1].wave}. Compute: {whole - shared:.3g} FLOPs, after "
        f"branching saves {shared / whole:.0%}. The longest run has "
        f"{max(each.tokens for each in jobs):,} tokens.",
        err=True,
    )
