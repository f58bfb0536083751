"""`outlast history`."""

import json
from typing import Annotated, Any

import typer

_HEADER = (
    f"{'step':>8} {'loss':>8} {'val loss':>8} {'grad norm':>9} {'rate':>9} {'tokens':>17} "
    f"{'attempt':>7} {'nodes':>5} {'dp':>4} {'tp':>2} {'pp':>2}"
)
_BITS_HEADER = f" {'val bits/byte':>13}"
_REWARD_HEADER = f" {'margin':>8} {'accuracy':>8} {'val margin':>10} {'val accuracy':>12}"


def history(
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A job's output, as a path or URI.")
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON line for each step.")
    ] = False,
) -> None:
    """Print the steps of a running or finished job."""
    from outlast_core.output.checks import check_is_output
    from outlast_core.output.history import read_history

    steps = read_history(output)
    if not steps:
        check_is_output(output)
    header = _HEADER + (_REWARD_HEADER if steps and "rewardMargin" in steps[0] else "")
    header += _BITS_HEADER * any("validationBitsPerByte" in step for step in steps)
    lines = list(map(json.dumps, steps)) if as_json else [header, *map(_row, steps)]
    if lines:
        typer.echo("\n".join(lines))


def _row(step: dict[str, Any]) -> str:
    def optional(key: str, width: int) -> str:
        return f"{step[key]:>{width}.4f}" if key in step else " " * width

    # No job has both these and rewards.
    bits = f"{step['validationBitsPerByte']:>13.4f}" if "validationBitsPerByte" in step else ""
    return (
        f"{step['step']:>8} {step['loss']:>8.4f} {optional('validationLoss', 8)} "
        f"{step['gradNorm']:>9.4f} "
        f"{step['learningRate']:>9.3e} {step['totalTokens']:>17,} {step['attempt']:>7} "
        f"{step['nodes']:>5} {step['dp']:>4} {step['tp']:>2} {step['pp']:>2} {bits}"
        f"{optional('rewardMargin', 8)} {optional('rewardAccuracy', 8)} "
        f"{optional('validationRewardMargin', 10)} {optional('validationRewardAccuracy', 12)}"
    ).rstrip()
