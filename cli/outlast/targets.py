"""An argument that names a job on Kubernetes, or any job's output."""

import os
from pathlib import Path
from typing import Annotated

import typer

Target = Annotated[
    str,
    typer.Argument(
        metavar="NAME|OUTPUT",
        help="A job on Kubernetes, as NAME or KIND/NAME, or any job's output.",
    ),
]


def is_output(target: str) -> bool:
    from outlast.job_info import kind_named

    if "/" in target:
        return not kind_named(target.rpartition("/")[0])
    return target.startswith(".") or os.path.isdir(os.path.join(target, "log"))


def output_of(
    target: str, namespace: str | None, context: str | None, kubeconfig: Path | None
) -> str:
    if is_output(target):
        return target
    from outlast.client import Client

    return Client(namespace, context=context, kubeconfig=kubeconfig).get(target).output
