"""`outlast logs`."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from outlast.errors import JobNotFoundError
from outlast.options import Context, Kubeconfig, Namespace
from outlast.targets import Target, is_output
from outlast_api.errors import InputError
from outlast_api.redaction import redact

if TYPE_CHECKING:
    from outlast_api.log_lines import LogLine
    from outlast_core.output.logs import Choice

_POLL_SECONDS = 1.0


def logs(
    target: Target,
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
    attempt: Annotated[int | None, typer.Option(min=1, help="Only this attempt.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank.")] = None,
    tail: Annotated[int | None, typer.Option(min=0, help="Only this many last lines.")] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Start each line with its time.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
    from_pods: Annotated[
        bool, typer.Option("--pods", help="Read the pods that exist, and not the output.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print what a job's head and nodes have printed, also after they are gone."""
    if not from_pods and is_output(target):
        from outlast_core.output.logs import Choice

        lines = _stored(target, follow, Choice(node, role, attempt, rank), tail)
    else:
        from outlast.client import Client

        client = Client(namespace, context=context, kubeconfig=kubeconfig)
        try:
            lines = client.logs(
                target,
                follow=follow,
                node=node,
                role=role,
                attempt=attempt,
                rank=rank,
                tail=tail,
                from_pods=from_pods,
                warn=lambda why: typer.echo(redact(f"note: {why}"), err=True),
            )
        except JobNotFoundError as error:
            raise JobNotFoundError(f"{error}; for a job that is gone, give its output") from None
    for line in lines:
        typer.echo(
            line.model_dump_json(exclude_none=True) if as_json else line.readable(timestamps)
        )


def _stored(output: str, follow: bool, choice: Choice, tail: int | None) -> Iterator[LogLine]:
    from outlast_core import storage
    from outlast_core.output.checks import check_is_output
    from outlast_core.output.logs import StoredLogs

    sources = StoredLogs(output).sizes()
    if not sources:
        check_is_output(output)
    if not (follow or any(map(choice.has_source, sources))):
        names = ", ".join(sorted({source.name for source in sources}))
        raise InputError(f"{output} has {f'logs only of {names}' if names else 'no logs'}")
    stored = StoredLogs(output, choice)
    yield from stored.read(tail)
    while follow:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(storage.StoreUnavailableError):
            yield from stored.read()
