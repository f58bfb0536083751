"""What the `outlast corpus` commands share: reading their options, and showing how they fare."""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING

import typer
from pydantic import ValidationError
from rich import progress
from rich.console import Console

from outlast_api.errors import InputError
from outlast_api.jobfile import absolute, absolute_pattern
from outlast_api.redaction import redact
from outlast_api.schema import Section
from outlast_api.validation import input_error
from outlast_core import storage
from outlast_core.machine import cores
from outlast_corpus.stages.claim import REMOVED
from outlast_corpus.stages.inputs import Input
from outlast_corpus.stages.ray_workers import RayWorkers
from outlast_corpus.stages.results import Counts
from outlast_corpus.stages.settings import Kind
from outlast_corpus.stages.stage import Session
from outlast_corpus.stages.workers import LocalWorkers, Workers

if TYPE_CHECKING:
    from outlast_corpus.pipeline.build import Report

_LINE_SECONDS = 5.0
# Messages are worded for the fields of a corpus file.
_FIELD = re.compile(
    r"^(threshold|languages|evaluations|model|label|output|tokenizer)(?=[:\[])"
    r"|(?<![\w/'.-])(passageWords|minWords|skipRules|minScore|vocabSize|specialTokens"
    r"|sampleMegabytes|textField|endToken|skipBadRecords)(?![\w/'.-])",
    re.MULTILINE,
)


def say(line: str) -> None:
    typer.echo(redact(line))


def items(listed: str | None) -> list[str] | None:
    return None if listed is None else listed.replace(",", " ").split()


def checked[S: Section](kind: type[S], **options: object) -> S:
    with _naming_options():
        try:
            return kind.model_validate(options)
        except ValidationError as error:
            raise input_error(error) from None


def located(
    uris: list[str], output: str, text_field: str, kind: Kind = "auto"
) -> tuple[list[Input], str]:
    """The inputs' files, and the output as any worker can find it."""
    if not all(uri.strip() for uri in (*uris, output)):
        raise InputError("an INPUT or --output is blank")
    here = os.getcwd()
    output = absolute(output, here, "--output")
    inputs = [
        Input(uri, "", text_field, kind).found_at(absolute_pattern(uri, here, uri), output, "INPUT")
        for uri in uris
    ]
    return inputs, output


@contextmanager
def running(
    count: int | None, ray: str | None, overwrite: bool, has_options: bool = True
) -> Iterator[Session]:
    if count and ray:
        raise InputError("--workers: a cluster's size is its own; leave out this or --ray")
    if count:
        os.environ["RAYON_NUM_THREADS"] = str(count)
    workers: Workers = RayWorkers(ray) if ray else LocalWorkers(count or cores())
    naming = _naming_options() if has_options else nullcontext()
    with closing(workers), closing(_Bars()) as bars, naming:
        yield Session(workers, bars.show, overwrite)


def show_counts(counts: Iterable[tuple[str, Counts]], output: str) -> None:
    for name, each in counts:
        line = f"{name}: kept {each.kept:,} of {each.documents:,} documents"
        if each.characters:
            line += f" and {each.kept_characters / each.characters:.1%} of the text"
        changes = [f"{count:,} {reason}" for reason, count in each.removed.items()]
        changes += [f"{each.shortened:,} shortened"] if each.shortened else []
        say(f"{line} ({', '.join(changes)})" if changes else line)
    say(f"Wrote {output}; what went is listed in {storage.join(output, REMOVED)}")


def show_report(report: Report, output: str) -> None:
    show_counts(report.dedup.items(), storage.join(output, "deduplicated"))
    show_counts(report.filter.items(), storage.join(output, "filtered"))
    for name, domain in report.domains.items():
        say(
            f"{name}: {domain.tokens:,} tokens make {domain.share:.1%} of the run, "
            f"and are seen {domain.repeats:,.2f} times"
        )
    say(f"For a job's spec, also in {storage.join(output, 'data.yaml')}:\n")
    say(report.job_block.rstrip())


@contextmanager
def _naming_options() -> Iterator[None]:
    def option(field: re.Match[str]) -> str:
        name = re.sub("[A-Z]", r"-\g<0>", field[0]).lower()
        return f"--{name.replace('special-tokens', 'special-token')}"

    try:
        yield
    except InputError as error:
        raise InputError(_FIELD.sub(option, str(error))) from None


class _Bars:
    """A progress bar on a terminal, and plain lines elsewhere."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
        )
        self._task = self._bar.add_task("")
        self._label, self._line_at = "", -math.inf

    def show(self, label: str, done: int, total: int) -> None:
        is_new, self._label = label != self._label, label
        if self._console.is_terminal:
            if is_new:
                self._bar.reset(self._task, total=total, completed=done, description=label)
                self._bar.start()
            self._bar.update(self._task, completed=done)
        elif is_new or time.monotonic() - self._line_at >= _LINE_SECONDS:
            self._line_at = time.monotonic()
            self._console.print(f"{label} {done:,}/{total:,}")

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
