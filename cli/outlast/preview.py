"""`outlast preview`."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlast.extras import require_train_extra
from outlast.options import JobFile, OnlyJob, Overrides
from outlast.preview_text import say, say_runs, side_labels
from outlast_api.errors import InputError
from outlast_api.jobfile import load_jobs, load_link

if TYPE_CHECKING:
    from outlast_core.data.chat.encoder import ChatEncoder
    from outlast_corpus.preview import Preview

_FIRST_RECORDS = 1000

Shown = Annotated[
    int | None,
    typer.Option("--samples", "-n", min=0, help="How many. Default: 2 of a source, all of a step."),
]
Step = Annotated[
    int | None, typer.Option(min=1, help="Show this step's batch, with each sample's place.")
]
Whole = Annotated[
    bool, typer.Option("--all", help=f"Count every record, not a source's first {_FIRST_RECORDS}.")
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object for each source, or sample.")
]


def preview(
    job_file: JobFile,
    overrides: Overrides = None,
    only: OnlyJob = None,
    step: Step = None,
    shown: Shown = None,
    whole: Whole = False,
    as_json: AsJson = False,
) -> None:
    """Show any job's batch of one step, or an SFTJob's or DPOJob's first samples with their
    targets marked. Writes nothing."""
    if step:
        link = load_link(job_file, overrides or (), only)
        require_train_extra()
        from outlast.preview_step import preview_step

        preview_step(link, step, shown, as_json)
        return
    shown = 2 if shown is None else shown
    links = load_jobs(job_file, overrides or (), only)
    links = [link for link in links if link.job.spec.objective != "pretrain"]
    if not links:
        raise InputError(
            f"{job_file}: every token of a PretrainJob is a target; give --step N to see a batch"
        )
    require_train_extra()
    from outlast_core.planning.origin import pin_origin
    from outlast_corpus.preview import chain_encoder, previews

    records = None if whole else max(_FIRST_RECORDS, shown)
    progress = partial(typer.echo, err=True)
    for link in links:
        origin = pin_origin(link.lineage[0].spec)
        with chain_encoder(link, origin) as encoder:
            if not as_json:
                stops = " ".join(map(encoder.tokenizer.spelling, encoder.stop_ids))
                say(f"{link.job.reference}: targets are in ⟦ ⟧, and a reply stops at {stops}")
            for found in previews(link, origin, encoder, shown, records, progress):
                if as_json:
                    print(json.dumps({"job": link.job.metadata.name, **_as_json(found, encoder)}))
                else:
                    _show(found, encoder, is_whole=found.records != records)


def _show(found: Preview, encoder: ChatEncoder, is_whole: bool) -> None:
    from outlast_corpus.conversations import described
    from outlast_corpus.preview import runs

    say(f"\n{found.source.path}: {found.source.source.uri}", bold=True)
    say(
        f"Records: {'' if is_whole else 'the first '}{found.records:,}. Samples: "
        f"{found.samples:,}, with {found.targets:,} targets in {found.tokens:,} tokens."
    )
    for line in described(found.tally):
        say(line, fg="yellow")
    for place, sample in found.shown:
        for label, conversation in zip(side_labels(sample), sample, strict=True):
            sizes = (
                f"{conversation.is_target.sum():,} targets in {len(conversation.tokens):,} tokens"
            )
            say(f"\n--- {place}{label}: {sizes}", bold=True)
            say_runs(runs(conversation, encoder))


def _as_json(found: Preview, encoder: ChatEncoder) -> dict[str, Any]:
    from outlast_corpus.preview import runs

    shown = [
        {
            "place": place,
            "conversations": [
                {
                    "tokens": each.tokens.tolist(),
                    "isTarget": each.is_target.tolist(),
                    "replies": [text for text, is_target in runs(each, encoder) if is_target],
                }
                for each in sample
            ],
        }
        for place, sample in found.shown
    ]
    counts = {key: getattr(found, key) for key in ("records", "samples", "tokens", "targets")}
    return {"source": found.source.path, **counts, "reasons": found.tally.counts, "shown": shown}
