"""`outlast checkpoints`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from outlast.extras import require_train_extra
from outlast.options import Context, Kubeconfig, Namespace
from outlast.targets import Target, output_of
from outlast_api.errors import InputError, OutlastError
from outlast_api.redaction import redact

if TYPE_CHECKING:
    from outlast_core.output.log import CheckpointId, RunLog

Pins = Annotated[
    list[str] | None,
    typer.Option("--pin", metavar="STEP|NAME", help="Keep this one until it is unpinned."),
]
Unpins = Annotated[
    list[str] | None,
    typer.Option("--unpin", metavar="STEP|NAME", help="Leave it to retention again."),
]
Prune = Annotated[
    bool, typer.Option("--prune", help="Delete those that are set aside, unless they are pinned.")
]
Keep = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="With --prune, also all but the newest N and the pinned."
    ),
]
Verify = Annotated[
    bool, typer.Option("--verify", help="Read every byte, and compare it with its checksum.")
]
Step = Annotated[int | None, typer.Option(help="List and verify only this step.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a JSON line for each checkpoint.")]

_MARKS = {"pinned": "pinned", "beforeDecay": "last before a decay", "setAside": "set aside"}


def checkpoints(
    target: Target,
    pins: Pins = None,
    unpins: Unpins = None,
    prune: Prune = False,
    keep: Keep = None,
    verify: Verify = False,
    step: Step = None,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List a job's checkpoints, and pin, prune or verify them, also while it runs.

    Exits with 1 if a checkpoint is damaged.
    """
    if keep and not prune:
        raise InputError("--keep: it says what --prune leaves, so give both")
    if step is not None and prune:
        raise InputError("--step: it does not limit --prune; use --pin and --keep for that")
    if verify:
        require_train_extra()
    from outlast_core.output import keeping

    log = keeping.open_output(output_of(target, namespace, context, kubeconfig), whole=True)
    for each in pins or ():
        keeping.pin(log, _step_or_name("--pin", each))
    for each in unpins or ():
        keeping.pin(log, _step_or_name("--unpin", each), pinned=False)
    if prune:
        steps = ", ".join(str(each.step) for each in keeping.prune(log, keep))
        typer.echo(f"Deleted: steps {steps}" if steps else "Nothing to prune", err=as_json)
    rows = {each: row for each, row in _rows(log).items() if step in (None, each.step)}
    if step is not None and not rows:
        keeping.kept_at(log, step)
    if not as_json:
        typer.echo(f"{'step':>9}  {'saved (UTC)':<16} {'size':>10}  name")
    for checkpoint, row in rows.items():
        if verify:
            row["damage"] = _damage(log, checkpoint)
        typer.echo(json.dumps(row) if as_json else redact(_line(row)))
    if damaged := sum(bool(row.get("damage")) for row in rows.values()):
        raise OutlastError(f"{damaged} of {len(rows)} checkpoints cannot be loaded")


def _step_or_name(option: str, given: str) -> int | CheckpointId:
    from outlast_core.output.log import CheckpointId

    if re.fullmatch("[0-9]{1,18}", given):
        return int(given)
    if checkpoint := CheckpointId.parse(given):
        return checkpoint
    raise InputError(f"{option}: expected a step or a checkpoint's name, not {given!r:.80}")


def _rows(log: RunLog) -> dict[CheckpointId, dict[str, Any]]:
    from outlast_core.output.log import Commit

    sizes = {commit.checkpoint: commit.size for _, commit in log.events(Commit)}
    decays = log.job.training.decays()
    return {
        checkpoint: {
            "step": checkpoint.step,
            "name": checkpoint.name,
            "time": at,
            "size": sizes[checkpoint],
            "pinned": checkpoint in log.pinned,
            "beforeDecay": checkpoint.step in decays,
            "setAside": checkpoint in log.set_aside,
        }
        for group in (log.checkpoints, log.set_aside)
        for checkpoint, at in sorted(group.items())
    }


def _line(row: dict[str, Any]) -> str:
    notes = [words for key, words in _MARKS.items() if row[key]]
    if "damage" in row:
        notes.append(f"DAMAGED: {row['damage']}" if row["damage"] else "intact")
    saved = datetime.fromtimestamp(row["time"], UTC)
    size = decimal(row["size"]) if row["size"] else ""
    line = f"{row['step']:>9}  {saved:%Y-%m-%d %H:%M} {size:>10}  {row['name']}"
    return f"{line}  {', '.join(notes)}".rstrip()


def _damage(log: RunLog, checkpoint: CheckpointId) -> str | None:
    from outlast_core.output.manifest import CheckpointDamagedError
    from outlast_train.state.checkpoint import Checkpoint

    try:
        stored = Checkpoint(checkpoint.uri(log.output))
        with ThreadPoolExecutor(stored.useful_streams()) as pool:
            list(pool.map(stored.verify_file, range(len(stored.manifest.files))))
    except CheckpointDamagedError as error:
        log.catch_up()
        if checkpoint not in {*log.checkpoints, *log.set_aside}:
            raise OutlastError(
                f"the job retired step {checkpoint.step} while it was being verified; pin it first"
            ) from None
        return str(error)
    return None
