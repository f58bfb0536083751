"""`outlast wait`."""

from typing import Annotated, Literal

import typer

from outlast.options import Context, Kubeconfig, Namespace, timeout_seconds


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
    seconds = None if timeout is None else timeout_seconds(timeout)
    from outlast.client import Client
    from outlast.watching import describe

    client = Client(namespace, context=context, kubeconfig=kubeconfig)
    typer.echo(describe(client.wait(name, until, seconds)))
