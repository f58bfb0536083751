"""`outlast preview --step`."""

import json
from functools import partial
from itertools import islice
from typing import Any

import typer

from outlast.preview_text import say, say_runs, side_labels
from outlast_api.chains import Link
from outlast_api.errors import InputError
from outlast_api.training_spec import SAMPLE_NAMES
from outlast_core.data.inspection import Drawn, samples_of_step
from outlast_core.data.samples import Conversation
from outlast_core.data.tokenizer import JobTokenizer, stored_tokenizer
from outlast_core.planning.resolved import ResolvedJob
from outlast_corpus.preview import decoded_runs
from outlast_observability.meter import source_names
from outlast_runtime.rehearsal import rehearsed


def preview_step(link: Link, step: int, shown: int | None, as_json: bool) -> None:
    with rehearsed(link, partial(typer.echo, err=True)) as (job, output):
        training = job.training
        if step > training.steps:
            raise InputError(f"--step {step}: the job ends at step {training.steps:,}")
        tokenizer = stored_tokenizer(output) if job.data.tokenizer else None
        if not as_json:
            say(
                f"Step {step:,} of {training.steps:,}: {training.batch_size_at(step):,} "
                f"{SAMPLE_NAMES[job.objective]} at a learning rate of "
                f"{training.learning_rate_at(step):.3g}"
            )
        for drawn in islice(samples_of_step(job, output, step), shown):
            if as_json:
                print(json.dumps({"step": step, **_as_json(drawn, job, tokenizer)}))
            else:
                _show(drawn, job, tokenizer)


def _show(drawn: Drawn, job: ResolvedJob, tokenizer: JobTokenizer | None) -> None:
    unit = "token" if job.objective == "pretrain" else "sample"
    place = (
        f"row {drawn.row}: {source_names(job.data)[drawn.source]}, sample {drawn.sample:,} in "
        f"epoch {drawn.epoch:,}, at {unit} {drawn.offset:,} of {drawn.shard}"
    )
    for label, conversation in zip(side_labels(drawn.content), drawn.content, strict=True):
        say(f"\n--- {place}{label}", bold=True)
        if tokenizer and job.objective != "pretrain":
            say_runs(decoded_runs(conversation, tokenizer))
        else:
            say(_text(conversation, tokenizer) or " ".join(map(str, conversation.tokens)))


def _as_json(drawn: Drawn, job: ResolvedJob, tokenizer: JobTokenizer | None) -> dict[str, Any]:
    sequences = [
        {
            "tokens": each.tokens.tolist(),
            "isTarget": each.is_target.tolist(),
            "text": _text(each, tokenizer),
        }
        for each in drawn.content
    ]
    place = {key: getattr(drawn, key) for key in ("row", "sample", "epoch", "shard", "offset")}
    return {"source": source_names(job.data)[drawn.source], **place, "sequences": sequences}


def _text(sequence: Conversation, tokenizer: JobTokenizer | None) -> str | None:
    if not tokenizer:
        return None
    return str(tokenizer.backend.decode(sequence.tokens.tolist(), skip_special_tokens=False))
