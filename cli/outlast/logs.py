"""`outlast logs`."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from outlast.errors import JobNotFoundError
from outlast.options import Context, Kubeconfig, Namespace
from outlast_api.errors import InputError
from outlast_api.redaction import redact

if TYPE_CHECKING:
    from outlast_core.output.logs import LogLine, Role

_POLL_SECONDS = 1.0


def logs(
    target: Annotated[
        str,
        typer.Argument(
            metavar="NAME|OUTPUT",
            help="A job on Kubernetes, as NAME or KIND/NAME, or any job's output.",
        ),
    ],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing new lines.")
    ] = False,
    node: Annotated[
        str | None,
        typer.Option(help="Only this node: its pod, the end of that name, or its machine."),
    ] = None,
    role: Annotated[
        Literal["head", "worker"] | None, typer.Option(help="Only the head, or only the nodes.")
    ] = None,
    tail: Annotated[int | None, typer.Option(min=0, help="Only this many last lines.")] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Start each line with its time.")
    ] = False,
    from_pods: Annotated[
        bool, typer.Option("--pods", help="Read the pods that exist, and not the output.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print what a job's head and nodes have printed, also after they are gone."""
    if not from_pods and _is_output(target):
        lines = _stored(target, follow, node, role, tail)
    else:
        from outlast.client import Client

        client = Client(namespace, context=context, kubeconfig=kubeconfig)
        try:
            lines = client.logs(
                target,
                follow=follow,
                node=node,
                role=role,
                tail=tail,
                from_pods=from_pods,
                warn=lambda why: typer.echo(redact(f"note: {why}"), err=True),
            )
        except JobNotFoundError as error:
            raise JobNotFoundError(f"{error}; for a job that is gone, give its output") from None
    for line in lines:
        stamp = f"{line.time:%Y-%m-%dT%H:%M:%S.%fZ} " if timestamps else ""
        typer.echo(f"{stamp}{line.source} | {line.text}")


def _is_output(target: str) -> bool:
    from outlast.job_info import kind_named

    if "/" in target:
        return not kind_named(target.rpartition("/")[0])
    return target.startswith(".") or os.path.isdir(os.path.join(target, "log"))


def _stored(
    output: str, follow: bool, node: str | None, role: Role | None, tail: int | None
) -> Iterator[LogLine]:
    from outlast_core import storage
    from outlast_core.output.logs import StoredLogs, chosen

    wanted, sources = chosen(node, role), StoredLogs(output).sizes()
    if not sources and not storage.names(storage.join(output, "log")):
        raise InputError(f"{output} is not a job's output: it has no log/")
    if not (follow or any(map(wanted, sources))):
        names = ", ".join(sorted({source.name for source in sources}))
        raise InputError(f"{output} has {f'logs only of {names}' if names else 'no logs'}")
    stored = StoredLogs(output, wanted)
    yield from stored.read(tail)
    while follow:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(storage.StoreUnavailableError):
            yield from stored.read()
