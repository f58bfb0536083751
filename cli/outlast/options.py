"""The arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from outlast_api.errors import InputError
from outlast_api.quantities import DURATION_PATTERN, parse_seconds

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


def timeout_seconds(timeout: str) -> float:
    if not re.fullmatch(DURATION_PATTERN, timeout):
        raise InputError(f"--timeout: expected a duration such as 90s or 1h30m, not {timeout!r}")
    return parse_seconds(timeout)
