"""Shows a running job: a progress bar on a terminal, and plain lines elsewhere."""

import math
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from outlast_api.redaction import redact
from outlast_api.report import ENDED, Report

_LINE_SECONDS = 5.0


class Display:
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
        )
        self._task = self._bar.add_task("", total=None)
        self._session = ""
        self._notices_shown = 0
        self._line = ""
        self._line_at = -math.inf

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, line: str, warning: bool = False) -> None:
        self._console.print(redact(line), style="yellow" if warning else None)

    def show(self, report: Report) -> None:
        if report.session != self._session:
            self._session, self._notices_shown = report.session, 0
        for notice in report.notices:
            if notice.number > self._notices_shown:
                self._notices_shown = notice.number
                self.say(f"{notice.reason}: {notice.message}", notice.warning)
        activity = _activity(report)
        if self._console.is_terminal:
            self._bar.update(
                self._task, total=report.steps, completed=report.step, description=activity
            )
        elif activity:
            line = f"step {report.step}/{report.steps}  {activity}" if report.steps else activity
            due = report.phase in ENDED or time.monotonic() - self._line_at >= _LINE_SECONDS
            if due and line != self._line:
                self._line, self._line_at = line, time.monotonic()
                self.say(line)


def _activity(report: Report) -> str:
    if report.reason != "Training" and report.phase not in ENDED:
        return report.message
    parts = [
        report.loss is not None and f"loss {report.loss:.4f}",
        report.reward_accuracy is not None and f"accuracy {report.reward_accuracy:.2f}",
        report.reward_margin is not None and f"margin {report.reward_margin:.3f}",
        report.tokens_per_second and f"{report.tokens_per_second:,.0f} tokens/s",
        report.nodes and f"nodes {len(report.nodes)}",
    ]
    return "  ".join(part for part in parts if isinstance(part, str))
