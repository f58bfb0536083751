"""`outlast run`."""

import os
import signal
import sys
import time
from types import FrameType
from typing import Annotated

import typer

from outlast.extras import require_train_extra
from outlast.options import JobFile, OnlyJob, Overrides
from outlast_api.chains import Link
from outlast_api.errors import InputError, OutlastError
from outlast_api.job import Job
from outlast_api.jobfile import load_jobs
from outlast_api.redaction import redact
from outlast_api.report import ENDED, Report

_POLL_SECONDS = 0.2
_STOPPED_STATUS = 130


def run(
    job_file: JobFile,
    overrides: Overrides = None,
    only: OnlyJob = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Serve /metrics on this port. Default: any free one."),
    ] = None,
) -> None:
    """Train a file's jobs on this machine, one after another. Run it again to resume.

    Ctrl-C saves and stops; a second Ctrl-C stops at once. Exits with 0 when every job has
    succeeded, 2 for wrong input, 130 when stopped, and 1 for any other failure.
    """
    links = load_jobs(job_file, overrides or (), only)
    require_train_extra()
    _check_parents(links)
    stop = _StopSignal()
    for number, link in enumerate(links, start=1):
        if len(links) > 1:
            typer.echo(f"{link.job.reference} ({number} of {len(links)})")
        try:
            _conclude(link.job, _follow(link, metrics_port, stop))
        except OutlastError as error:
            if len(links) == 1:
                raise
            left = ", ".join(str(later.job.reference) for later in links[number:])
            rest = f"\nNot started: {left}" if left else ""
            raise type(error)(f"{link.job.reference} failed: {error}{rest}") from None


def _check_parents(links: list[Link]) -> None:
    """Before any job trains. One that has started no longer needs its parent."""
    from outlast_core.output.log import RunLog
    from outlast_core.planning.origin import missing_parent

    for link in links:
        spec = link.job.spec
        if spec.model.from_job and not link.parent and not RunLog(spec.output).creation:
            raise missing_parent(spec)


def _conclude(job: Job, report: Report) -> None:
    if report.phase == "Succeeded":
        typer.echo(redact(f"Succeeded: {report.message}. The model is in {job.spec.output}/model"))
    elif report.phase == "Suspended":
        typer.echo(f"Stopped: {report.message}. Run the same command to go on.")
        raise typer.Exit(_STOPPED_STATUS)
    elif report.reason in ("InvalidInput", "NothingFits"):
        raise InputError(report.message)
    else:
        raise OutlastError(report.message)


def _follow(link: Link, metrics_port: int | None, stop: _StopSignal) -> Report:
    from outlast.display import Display
    from outlast_runtime.local_cluster import LocalCluster

    with LocalCluster(link.job, metrics_port, link.parent_output) as cluster, Display() as display:
        announced = False
        while not (report := cluster.poll(suspend=stop.received)) or report.phase not in ENDED:
            if report and report.steps and not announced:
                announced = True
                url = f"http://127.0.0.1:{cluster.metrics_port}/metrics"
                display.say(f"While it runs: metrics at {url}, logs in {cluster.log_folder}")
            if report:
                display.show(report)
            time.sleep(_POLL_SECONDS)
        display.show(report)
        if report.reason == "TrainingFailed":
            cluster.keep_logs = True
            output = link.job.spec.output
            display.say(f"See `outlast logs {output}`. A copy stays in {cluster.log_folder}")
        return report


class _StopSignal:
    def __init__(self) -> None:
        self.received = False
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._receive)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(signal.SIGHUP, self._receive)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise typer.Exit(_STOPPED_STATUS)
        if number == signal.SIGHUP:
            # A write to the closed terminal would end the run before it has saved.
            for stream in sys.stdout, sys.stderr:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        self.received = True
