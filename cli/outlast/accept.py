"""`outlast accept`."""

import glob
import json
import math
import re
import secrets
import signal
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.options import Context, Kubeconfig, Namespace, OnlyJob, Overrides
from outlast_api.chains import Link
from outlast_api.errors import InputError
from outlast_api.job import MAX_NODES
from outlast_api.jobfile import load_link
from outlast_api.quantities import DURATION_PATTERN, parse_seconds
from outlast_api.redaction import redact

if TYPE_CHECKING:
    from outlast.acceptance.trial import Trial
    from outlast.acceptance.verdicts import Verdict

_TITLES = {"mfu": "MFU", "link": "Link", "s3": "S3", "recovery": "Recovery", "result": "Result"}
_GIGA = 1e9


def accept(
    output: Annotated[
        str,
        typer.Option(
            metavar="PREFIX", help="Where it makes a folder of its own, such as s3://runs."
        ),
    ],
    job_file: Annotated[
        Path | None,
        typer.Argument(metavar="[JOB.yaml]", help="A job whose model, nodes and pods to borrow."),
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(min=2, max=MAX_NODES, help="Default: the job's, else 2.")
    ] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=0, help="0 trains on CPUs. Default: the job's, else 8.")
    ] = None,
    overrides: Overrides = None,
    only: OnlyJob = None,
    min_mfu: Annotated[
        float | None, typer.Option(min=0, max=1, help="Such as 0.4. Default: by the planner's.")
    ] = None,
    min_link: Annotated[
        float | None, typer.Option(min=0, help="GB/s for each node. Default: by the planner's.")
    ] = None,
    min_s3: Annotated[
        float | None, typer.Option(min=0, help="GB/s in all. Default: by checkpoint.maxInterval.")
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="For each wait on a job.")
    ] = "45m",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check a cluster's speed and its recovery, with two short jobs on synthetic data.

    Exits with 0 if every check passes, 1 if one fails, 2 for wrong input, and 5 if the cluster
    does not answer at the start.
    """
    from outlast.acceptance.jobs import default_job, trial_jobs
    from outlast.acceptance.trial import WAITS_OF_A_JOB, Trial
    from outlast.acceptance.verdicts import Minimums, judge
    from outlast.client import Client
    from outlast.kube import Kube
    from outlast.plan import model_of

    if not (re.fullmatch(DURATION_PATTERN, timeout) and (seconds := parse_seconds(timeout))):
        raise InputError(f"--timeout: expected a duration such as 90s or 1h30m, not {timeout!r}")
    if not ("://" in output or output.startswith("/")) or glob.has_magic(output):
        raise InputError(
            "--output: expected a URI such as s3://bucket/folder, or an absolute path that the "
            f"pods share with this machine, with no wildcard; not {output!r}"
        )
    if job_file:
        real = load_link(job_file, overrides or (), only)
    else:
        real = Link(default_job(nodes, gpus_per_node, overrides or ()))
    jobs = trial_jobs(
        real.job,
        model_of(real),
        name=f"accept-{secrets.token_hex(5)}",
        prefix=output,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        deadline_seconds=math.ceil(WAITS_OF_A_JOB * seconds),
    )
    namespace = namespace or (real.job.metadata.model_extra or {}).get("namespace")
    client = Client(namespace, context=context, kubeconfig=kubeconfig)
    trial = Trial(client, Kube(kubeconfig, context), jobs, seconds, _say)
    least = Minimums(min_mfu, min_link and min_link * _GIGA, min_s3 and min_s3 * _GIGA)
    with _cleaning_up(trial):
        evidence = trial.run()
        verdicts = judge(evidence, least)
        typer.echo((_json if as_json else _text)(verdicts, evidence.trouble))
        trial.keeps_records = not _passed(verdicts, evidence.trouble)
    raise typer.Exit(1 if trial.keeps_records else 0)


@contextmanager
def _cleaning_up(trial: Trial) -> Iterator[None]:
    """Only a second Ctrl-C leaves anything behind."""
    # Under nohup a hang-up is ignored, and stays so.
    before = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
        # Also here, so that a first Ctrl-C during it does not end it.
        trial.clean_up()
    finally:
        try:
            trial.clean_up()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            if left := trial.leftovers():
                _say(f"left for you to delete: {', '.join(left)}")


def _say(line: str) -> None:
    # A terminal or a pipe that has gone must not keep the jobs from being deleted.
    with suppress(OSError):
        typer.echo(redact(line), err=True)


def _passed(verdicts: list[Verdict], trouble: str | None) -> bool:
    return not trouble and all(verdict.passed for verdict in verdicts)


def _json(verdicts: list[Verdict], trouble: str | None) -> str:
    checks = [verdict.model_dump() for verdict in verdicts]
    passed = _passed(verdicts, trouble)
    return json.dumps({"passed": passed, "trouble": trouble and redact(trouble), "checks": checks})


def _text(verdicts: list[Verdict], trouble: str | None) -> str:
    lines = []
    for verdict in verdicts:
        title = f"{'PASS' if verdict.passed else 'FAIL'}  {_TITLES[verdict.check]:<10}"
        more = [verdict.needed and f"needs {verdict.needed}", *textwrap.wrap(verdict.advice or "")]
        lines += [title + verdict.found, *(" " * len(title) + line for line in more if line)]
    if trouble:
        lines.append(f"The run was cut short: {redact(trouble)}")
    return "\n".join(lines)
