"""`outlast scaling fit`."""

from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.extras import require_report_extra
from outlast.report import write_file
from outlast.scaling.shared import AsJson
from outlast_api.errors import InputError

if TYPE_CHECKING:
    from outlast_core.scaling.fit import Fit
    from outlast_core.scaling.measurements import Measurements

_PLOT_FORMATS = ("png", "svg", "pdf")


def fit(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Jobs' outputs, folders of them, or CSV files."),
    ],
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="Take only such rows of a CSV. May be repeated."),
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="Fit this validation source of the jobs.")
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the fit, as .png, .svg or .pdf.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit scaling laws to finished runs. Exits with 2 if they support none."""
    from outlast_core.scaling.fit import fit_of

    kind = PurePosixPath(plot or "").suffix.lower().removeprefix(".")
    if plot:
        require_report_extra()
        if kind not in _PLOT_FORMATS:
            raise InputError(f"--plot: {plot} should end in .png, .svg or .pdf")
    found = fit_of(_measurements(inputs, where or [], source))
    if plot:
        from outlast_observability.report.scaling import plot_of

        write_file(plot, plot_of(found, kind))
    typer.echo(found.model_dump_json() if as_json else _text_of(found))


def _measurements(inputs: list[str], where: list[str], source: str | None) -> Measurements:
    from outlast_core import storage
    from outlast_core.scaling.outputs import read_outputs
    from outlast_core.scaling.tables import read_tables

    def is_file(uri: str) -> bool:
        files, path = storage.locate(uri)
        with storage.reaching(uri):
            if not files.exists(path):
                raise InputError(f"{uri} does not exist")
            return not files.isdir(path)

    if len(kinds := set(map(is_file, inputs))) > 1:
        raise InputError("give either CSV files or outputs, since their losses need not compare")
    if kinds == {False}:
        if where:
            raise InputError("--where is for CSV files; name the outputs that you want")
        return read_outputs(inputs, source)
    if source:
        raise InputError("--source is for jobs' outputs; a CSV has one loss")
    if wrong := [each for each in where if "=" not in each]:
        raise InputError(f"--where {wrong[0]}: expected COLUMN=VALUE")
    return read_tables(inputs, dict(each.partition("=")[::2] for each in where))


def _text_of(found: Fit) -> str:
    from outlast_core.scaling.fit import shortened

    lines = [f"From {found.runs:,} runs, with C in FLOPs and 95% intervals:"]
    for name, law in found.laws.items():
        floor = f"{law.floor:.4g} + " if law.floor else ""
        formula = f"{name} = {floor}{law.coefficient:.4g} C^{law.exponent:.4f}"
        letter = {found.size_name: "a", "tokens": "b"}.get(name, "exponent")
        (low, high), (least, most) = law.exponent_interval, law.power.fitted
        lines.append(
            f"  {formula:<46} {letter} {low:.3f} to {high:.3f}, "
            f"from {len(law.points)} budgets of {least:.3g} to {most:.3g}"
        )
    return "\n".join(lines + shortened(found.notes))
