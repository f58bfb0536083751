"""The `outlast` command. Each subcommand imports its heavy parts only when it runs."""

import sys

import typer

from outlast.accept import accept
from outlast.checkpoints import checkpoints
from outlast.corpus import corpus
from outlast.errors import exit_status
from outlast.export import export
from outlast.generate import generate
from outlast.history import history
from outlast.logs import logs
from outlast.plan import plan
from outlast.prepare import prepare
from outlast.preview import preview
from outlast.report import report
from outlast.requests import profile, save
from outlast.rewind import rewind
from outlast.run import run
from outlast.scaling import scaling
from outlast.status import status
from outlast.validate import validate
from outlast.wait import wait
from outlast_api.errors import OutlastError
from outlast_api.redaction import redact

app = typer.Typer(
    help="Train language models through node failures, on one machine or on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(run, validate, plan, accept),
    *(status, wait, logs, history, report),
    *(checkpoints, save, rewind, profile),
    *(prepare, preview, export, generate),
):
    app.command()(command)
app.add_typer(corpus, name="corpus")
app.add_typer(scaling, name="scaling")


def main() -> None:
    try:
        app()
    except OutlastError as error:
        print(redact(f"error: {error}"), file=sys.stderr)
        sys.exit(exit_status(error))
