"""`outlast scaling`."""

import typer

from outlast.scaling.fit import fit
from outlast.scaling.suggest import suggest
from outlast.scaling.sweep import sweep

scaling = typer.Typer(
    help="Choose a run by scaling laws: the paper's, or your own from small runs.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in suggest, sweep, fit:
    scaling.command()(command)
