"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[
    Path, typer.Argument(metavar="JOB.yaml", help="The job, as YAML or JSON.", show_default=False)
]
OnlyJob = Annotated[
    str | None,
    typer.Option(
        "--job",
        metavar="NAME",
        help="Take only this job of a file that holds several, and apply --set to it alone.",
        show_default=False,
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="PATH=VALUE",
        help="Change a field, as in spec.nodes.count=4. VALUE is YAML, and null removes the "
        "field. May be repeated.",
        show_default=False,
    ),
]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: that of the context.")
]
Context = Annotated[
    str | None, typer.Option(help="The kubeconfig's context. Default: its current one.")
]
Kubeconfig = Annotated[Path | None, typer.Option(help="Default: $KUBECONFIG, else ~/.kube/config.")]
