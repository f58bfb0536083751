"""`outlast status`."""

import json
from typing import Annotated

import typer

from outlast.options import Context, Kubeconfig, Namespace
from outlast_api.redaction import redact


def status(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A job, as NAME or KIND/NAME. Default: list all."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show what a job on Kubernetes is doing, and why."""
    from outlast import status_view as view
    from outlast.client import Client

    client = Client(namespace, context=context, kubeconfig=kubeconfig)
    if name:
        overview = client.overview(name)
        text = json.dumps(view.overview_json(overview)) if as_json else view.explain(overview)
    elif as_json:
        text = json.dumps(list(map(view.job_json, client.list())))
    else:
        jobs = client.list()
        text = view.job_table(jobs) if jobs else f"No jobs in the namespace {client.namespace}"
    typer.echo(text if as_json else redact(text))
