"""`outlast rewind`."""

import shlex
from typing import Annotated

import typer

from outlast.options import Context, Kubeconfig, Namespace
from outlast.targets import Target, is_output
from outlast_api.redaction import redact


def rewind(
    target: Target,
    step: Annotated[
        int, typer.Option(min=1, help="A kept step, as `outlast checkpoints` lists them.")
    ],
    hold: Annotated[
        bool,
        typer.Option("--hold", help="Leave a job on Kubernetes suspended, to edit it first."),
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Take a job back to a kept step. Later checkpoints are set aside, not deleted."""
    if is_output(target):
        from outlast_core.output import keeping

        keeping.rewind(keeping.open_output(target), step)
        output, then = target, "Run the job again to go on from there."
    else:
        from outlast.client import Client

        client = Client(namespace, context=context, kubeconfig=kubeconfig)
        job = client.rewind(target, step, hold=hold)
        resume = f"kubectl patch -n {job.namespace} {job.kind.lower()} {job.name} --type=merge"
        output, then = job.output, f"{job} goes on from there."
        if job.spec.get("suspend"):
            then = f"""It is suspended. To go on: {resume} -p '{{"spec":{{"suspend":false}}}}'"""
    typer.echo(redact(f"{output} is back at step {step:,}. {then}"))
    prune = f"outlast checkpoints {shlex.quote(output)} --prune"
    typer.echo(redact(f"Later checkpoints are set aside until you run `{prune}`."))
