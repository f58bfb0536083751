"""Writes the output that a job would leave, at chosen times and with no training."""

import re
from datetime import UTC, datetime

from outlast_api.log_lines import LogLine
from outlast_api.validation import parse_job
from outlast_core import storage
from outlast_core.attempt import StepResult
from outlast_core.data.prepared import PreparedData
from outlast_core.output.history import HistoryWriter
from outlast_core.output.log import CheckpointId, Claim, Commit, Creation, Entry, Finish, Rollback
from outlast_core.output.logs import HEAD, Source
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolve import resolve_training
from outlast_core.planning.resolved import ResolvedJob
from outlast_observability.report.page import summaries_of
from tests.jobs import small_job

START = 1_800_000_000.0
STEP_TOKENS = 1000
_NOTICE = re.compile(r"(?:(\w+) \((\w+)\): |(\w+): )?(.*)", re.DOTALL)


class Script:
    """Time passes only in `train` and `wait`."""

    def __init__(self, output, steps=1000, start=START, **sections):
        self.output, self.now = str(output), start
        self.epoch = self.attempt = self.step = self._entries = 0
        self._writers, self._logs = [], {}
        spec = parse_job(small_job(output, steps, **sections)).spec
        model = spec.model.architecture(258)
        data, training = PreparedData(sequence_length=32), resolve_training(spec, model, None)
        self._append(
            Creation(spec=spec, job=ResolvedJob(model=model, data=data, training=training))
        )

    def wait(self, seconds):
        self.now += seconds
        return self

    def claim(self):
        self.epoch += 1
        self._writers.append(HistoryWriter(self.output, self.epoch))
        self._lines = self._logs[Source(datetime.fromtimestamp(self.now, UTC), HEAD)] = []
        return self._append(Claim(epoch=self.epoch))

    def launch(self, nodes=3, after=None):
        self.attempt, self.nodes = self.attempt + 1, nodes
        self.step = self.step if after is None else after
        return self.say(f"AttemptStarted: training from step {self.step} on {nodes} nodes")

    def train(self, steps, seconds=1.0, loss=2.0, **values):
        layout = Layout(dp=self.nodes, tp=1, stage_layers=(3,), micro_batch_size=1)
        for _ in range(steps):
            self.step, self.now = self.step + 1, self.now + seconds
            result = StepResult(
                **{"grad_norm": 1.0, "learning_rate": 1e-3} | values,
                step=self.step,
                loss=loss,
                step_tokens=STEP_TOKENS,
                total_tokens=STEP_TOKENS * self.step,
                time=self.now,
                sample_digest=0,
            )
            self._writers[-1].add(result, self.attempt, self.nodes, layout)
        return self

    def say(self, text, **fields):
        """Takes a notice as `outlast logs` shows it."""
        phase, why, reason, message = _NOTICE.fullmatch(text).groups()
        own = {"node": HEAD, "attempt": self.attempt, "phase": phase, "reason": why or reason}
        self._lines.append(LogLine(time=self.now, message=message, **own, **fields).encode())
        return self

    def warn(self, text, **fields):
        return self.say(text, level="warning", **fields)

    def lose(self, node="node-3", machine=None):
        text = f"NodeLost: lost {node}: its connection closed"
        return self.warn(text, suspect=machine or node).wait(0.001)

    def commit(self):
        checkpoint = CheckpointId(self.epoch, self.attempt, self.step)
        return self._append(Commit(checkpoint=checkpoint, retired=[]))

    def roll_back(self, onset):
        where = {"epoch": self.epoch, "attempt": self.attempt}
        self._append(Rollback(**where, from_step=onset - 1, onset=onset, tries=1, skipped=[]))
        return self.wait(0.001)

    def finish(self):
        return self._append(Finish())

    def store(self, logs=True):
        """Returns the output."""
        for writer in self._writers:
            writer.flush()
        for source, lines in self._logs.items() if logs else ():
            storage.write(source.uri(self.output, 0), b"".join(lines))
        return self.output

    def summary(self, logs=True):
        return summaries_of([self.store(logs)], self.now)[0]

    def _append(self, event):
        entry = Entry(writer="script", time=self.now, event=event).model_dump_json()
        storage.write(storage.join(self.output, "log", f"{self._entries:09d}.json"), entry.encode())
        self._entries += 1
        return self


def started(output, **options):
    return Script(output, **options).claim().launch()
