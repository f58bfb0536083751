"""`outlast report`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from outlast.extras import require_report_extra
from outlast_api.errors import InputError
from outlast_api.redaction import redact
from outlast_core import storage


def report(
    outputs: Annotated[
        list[str],
        typer.Argument(
            metavar="OUTPUT...", help="A job's output, as a path or URI. Several are compared."
        ),
    ],
    to: Annotated[
        str, typer.Option("--to", "-o", metavar="FILE", help="The page, as a path or URI.")
    ] = "report.html",
) -> None:
    """Write an HTML page on the health of running or finished jobs."""
    require_report_extra()
    from outlast_observability.report.page import page_of, summaries_of

    try:
        summaries = summaries_of(outputs, time.time())
        # A path need not be valid UTF-8.
        write_file(to, page_of(summaries).encode(errors="replace"))
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or error} does not exist") from None
    lines = [f"{each.name}: {each.health.word}. {each.health.why}" for each in summaries]
    typer.echo(redact("\n".join([*lines, f"Wrote {to}"])).encode(errors="replace"))


def write_file(to: str, content: bytes) -> None:
    if "://" in to:
        storage.write(to, content)
        return
    # Not by a rename, which would replace a link or a device.
    try:
        Path(to).parent.mkdir(parents=True, exist_ok=True)
        Path(to).write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {to}: {error.strerror}") from None
