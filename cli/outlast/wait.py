"""`outlast wait`."""

import re
from typing import Annotated, Literal

import typer

from outlast.options import Context, Kubeconfig, Namespace
from outlast_api.errors import InputError
from outlast_api.quantities import DURATION_PATTERN, parse_seconds


def wait(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A job, as NAME or KIND/NAME.")],
    until: Annotated[
        Literal["Succeeded", "Failed", "Running", "Suspended", "DataReady"],
        typer.Option("--for", case_sensitive=False, help="What to wait for."),
    ] = "Succeeded",
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Such as 90s or 1h30m. Default: no limit."),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Wait until a job on Kubernetes has succeeded.

    Exits with 0 when it has, 1 if it has ended in another way, 2 for wrong input, 3 when the time
    is up, 4 if the job was deleted, and 5 if the cluster does not answer at the start.
    """
    if timeout is not None and not re.fullmatch(DURATION_PATTERN, timeout):
        raise InputError(f"--timeout: expected a duration such as 90s or 1h30m, not {timeout!r}")
    from outlast.client import Client
    from outlast.watching import describe

    client = Client(namespace, context=context, kubeconfig=kubeconfig)
    typer.echo(describe(client.wait(name, until, parse_seconds(timeout) if timeout else None)))
