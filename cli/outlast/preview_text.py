"""Prints a user's text, with its targets marked."""

import re
from collections.abc import Iterable, Sized
from typing import Any

import typer

# They would act on a terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, **style: Any) -> None:
    typer.secho(_CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text), **style)


def say_runs(runs: Iterable[tuple[str, bool]]) -> None:
    for text, is_target in runs:
        say(f"⟦{text}⟧" if is_target else text, nl=False, fg="green" if is_target else None)
    typer.echo()


def side_labels(sample: Sized) -> list[str]:
    return [", chosen", ", rejected"] if len(sample) == 2 else [""]
