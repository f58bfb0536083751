"""`outlast save` and `outlast profile`: requests to a running job, by way of its output's log."""

import contextlib
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.errors import WaitTimeoutError
from outlast.options import Context, Kubeconfig, Namespace, timeout_seconds
from outlast.targets import Target, output_of
from outlast_api.errors import InputError, OutlastError
from outlast_api.redaction import redact

if TYPE_CHECKING:
    from outlast_core.output.log import RunLog

_POLL_SECONDS = 0.5
# Many more would make the rank look like a straggler.
_MOST_PROFILED_STEPS = 10

Timeout = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for the job.")]


def save(
    target: Target,
    pin: Annotated[bool, typer.Option("--pin", help="Keep it until it is unpinned.")] = False,
    timeout: Timeout = "30m",
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Have a running job store a checkpoint now, and wait for it. Training goes on."""
    from outlast_core.output import keeping
    from outlast_core.output.edits import current_step
    from outlast_core.output.entries import SaveRequest

    seconds = timeout_seconds(timeout)
    log = _running(output_of(target, namespace, context, kubeconfig))
    step, before = current_step(log), set(log.checkpoints)
    log.append(SaveRequest(step=step))

    def stored() -> bool:
        return any(each.step >= step for each in log.checkpoints.keys() - before)

    _await(log, stored, seconds, "checkpoint")
    checkpoint = max(log.checkpoints)
    if pin:
        keeping.pin(log, checkpoint)
    typer.echo(redact(f"Step {checkpoint.step:,} is in {checkpoint.uri(log.output)}"))


def profile(
    target: Target,
    steps: Annotated[int, typer.Option(min=1, max=_MOST_PROFILED_STEPS, help="How many.")] = 3,
    ranks: Annotated[
        list[int] | None, typer.Option("--rank", min=0, help="May be repeated. Default: 0.")
    ] = None,
    timeout: Timeout = "30m",
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Record a few steps of a running job as a trace for ui.perfetto.dev, and print its place."""
    from outlast_core import storage
    from outlast_core.output.entries import ProfileRequest
    from outlast_core.output.history import read_history

    seconds, ranks = timeout_seconds(timeout), sorted(set(ranks or [0]))
    log = _running(output_of(target, namespace, context, kubeconfig))
    for last in read_history(log.output, log.saved_step)[-1:]:
        if ranks[-1] >= (size := last["dp"] * last["tp"] * last["pp"]):
            raise InputError(f"--rank {ranks[-1]}: the job's last rank is {size - 1}")
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
    request = ProfileRequest(name=name, steps=steps, ranks=ranks)
    log.append(request)
    uris = [request.uri(log.output, rank) for rank in ranks]

    def stored() -> bool:
        names = storage.names(uris[0].rpartition("/")[0])
        return all(uri.rpartition("/")[2] in names for uri in uris)

    _await(log, stored, seconds, "trace")
    typer.echo(redact("\n".join(uris)))


def _running(output: str) -> RunLog:
    from outlast_core.output import keeping

    log = keeping.open_output(output)
    if not _has_a_head(log):
        state = "has finished" if log.finished else "is not running, or runs under torchrun"
        raise InputError(f"the job in {output} {state}")
    keeping.check_takes_notes(log)
    return log


def _has_a_head(log: RunLog) -> bool:
    """A head that was killed still seems to be at work."""
    from outlast_core.output.experience import read_experience

    return not log.finished and read_experience(log.output).head_at_work


def _await(log: RunLog, stored: Callable[[], bool], seconds: float, what: str) -> None:
    from outlast_core.storage import StoreUnavailableError

    deadline, epoch = time.monotonic() + seconds, log.epoch
    while time.monotonic() < deadline:
        with contextlib.suppress(StoreUnavailableError):
            asked_head_is_gone = log.epoch != epoch or not _has_a_head(log)
            log.catch_up()
            if stored():
                return
            if asked_head_is_gone:
                raise OutlastError(f"the job stopped or restarted before it stored the {what}")
        time.sleep(_POLL_SECONDS)
    raise WaitTimeoutError(f"no {what} came within {seconds:.0f} s; is the job taking steps?")
