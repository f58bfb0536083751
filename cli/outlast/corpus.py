"""`outlast corpus`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from outlast.extras import require_corpus_extra

corpus = typer.Typer(
    help="Turn raw documents into token shards.", no_args_is_help=True, rich_markup_mode=None
)

Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Files, folders or globs, as paths or fsspec URIs."),
]
Output = Annotated[
    str, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder, or a URI.")
]
TextField = Annotated[str, typer.Option(help="The key or column that holds a document.")]
Format = Annotated[
    Literal["jsonl", "parquet"] | None,
    typer.Option(help="Default: Parquet stays Parquet, and all else becomes gzipped JSON lines."),
]
Kind = Annotated[Literal["auto", "text", "code", "math"], typer.Option(help="What the input is.")]
SkipBad = Annotated[
    bool, typer.Option("--skip-bad-records", help="List them as removed, instead of stopping.")
]
Workers = Annotated[
    int | None, typer.Option(min=1, max=4096, help="Processes on this machine. Default: its cores.")
]
Ray = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Run on this Ray cluster, or on `auto`.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the results of other inputs or settings.")
]


@corpus.callback()
def _check_installation() -> None:
    require_corpus_extra()


@corpus.command()
def dedup(
    inputs: Inputs,
    output: Output,
    threshold: Annotated[
        float | None, typer.Option(help="The Jaccard similarity of a near copy. Default: 0.8.")
    ] = None,
    near: Annotated[bool, typer.Option(help="Remove near copies too.")] = True,
    passages: Annotated[bool, typer.Option(help="Cut out repeated passages too.")] = True,
    passage_words: Annotated[
        int | None, typer.Option(help="The least in such a passage. Default: 50.")
    ] = None,
    kind: Kind = "auto",
    text_field: TextField = "text",
    format: Format = None,
    skip_bad_records: SkipBad = False,
    workers: Workers = None,
    ray: Ray = None,
    overwrite: Overwrite = False,
) -> None:
    """Remove copies of documents and of passages, across all inputs. The first copy stays."""
    from outlast.corpus_console import checked, located, running, show_counts
    from outlast_corpus.dedup.steps import deduplicate
    from outlast_corpus.stages.results import Writing
    from outlast_corpus.stages.settings import DedupSettings

    settings = checked(
        DedupSettings, threshold=threshold, near=near, passages=passages, passageWords=passage_words
    )
    found, output = located(inputs, output, text_field, kind)
    with running(workers, ray, overwrite) as session:
        counts = deduplicate(found, output, settings, Writing(format, skip_bad_records), session)
    show_counts(zip(inputs, counts, strict=True), output)


@corpus.command("filter")
def filter_documents(
    inputs: Inputs,
    output: Output,
    languages: Annotated[
        str | None, typer.Option(help="Those to keep, or `any`. Default: en,zh.")
    ] = None,
    min_words: Annotated[int | None, typer.Option(help="Default: 20.")] = None,
    skip_rules: Annotated[
        str | None, typer.Option(help="Rules to leave out, as in markup,short_lines.")
    ] = None,
    evaluations: Annotated[
        list[str] | None,
        typer.Option(metavar="URI", help="Remove what overlaps these sets. May be repeated."),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="URI", help="A fastText classifier.")] = None,
    label: Annotated[str | None, typer.Option(help="Its class of good documents.")] = None,
    min_score: Annotated[
        float | None, typer.Option(help="The least likelihood of that class. Default: 0.5.")
    ] = None,
    kind: Kind = "auto",
    text_field: TextField = "text",
    format: Format = None,
    skip_bad_records: SkipBad = False,
    workers: Workers = None,
    ray: Ray = None,
    overwrite: Overwrite = False,
) -> None:
    """Remove documents by language, quality, a model's score, and overlap with evaluations."""
    from outlast.corpus_console import checked, items, located, running, show_counts
    from outlast_corpus.filtering.steps import Filter
    from outlast_corpus.pipeline.corpus_file import anchored_filter
    from outlast_corpus.stages.results import Writing
    from outlast_corpus.stages.settings import FilterSettings

    settings = checked(
        FilterSettings,
        languages=items(languages),
        minWords=min_words,
        skipRules=items(skip_rules),
        evaluations=evaluations,
        model=model,
        label=label,
        minScore=min_score,
    )
    found, output = located(inputs, output, text_field, kind)
    with running(workers, ray, overwrite) as session:
        rules = Filter.checked(anchored_filter(settings, os.getcwd()), output)
        counts = rules.run(found, output, Writing(format, skip_bad_records), session)
    show_counts(zip(inputs, counts, strict=True), output)


@corpus.command()
def tokenizer(
    inputs: Inputs,
    output: Output,
    vocab_size: Annotated[
        int | None, typer.Option(help="With special tokens and padding. Default: 102400.")
    ] = None,
    special_tokens: Annotated[
        list[str] | None,
        typer.Option("--special-token", help="Beside the begin and end tokens. May be repeated."),
    ] = None,
    sample_megabytes: Annotated[
        int | None, typer.Option(help="The most text to train on. Default: 1000.")
    ] = None,
    text_field: TextField = "text",
    workers: Workers = None,
    ray: Ray = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a byte-level BPE, and write DIR/tokenizer.json."""
    from outlast.corpus_console import checked, located, running, say
    from outlast_corpus.pipeline.tokenizer import train_tokenizer
    from outlast_corpus.stages.settings import TokenizerSettings

    settings = checked(
        TokenizerSettings,
        vocabSize=vocab_size,
        specialTokens=special_tokens,
        sampleMegabytes=sample_megabytes,
    )
    found, output = located(inputs, output, text_field)
    with running(workers, ray, overwrite) as session:
        trained = train_tokenizer(found, output, settings, session)
    say(
        f"{output} holds a tokenizer of {trained.size:,} tokens, {trained.learned:,} of them "
        f"learned from {trained.characters:,} characters"
    )
    if trained.learned < settings.learned:
        say("The text is too short to fill it: add text, or lower --vocab-size")


@corpus.command()
def tokenize(
    inputs: Inputs,
    output: Output,
    tokenizer: Annotated[
        str, typer.Option(metavar="URI", help="A tokenizer.json, its folder, or `bytes`.")
    ],
    end_token: Annotated[str | None, typer.Option(help="Default: the tokenizer's own.")] = None,
    text_field: TextField = "text",
    workers: Workers = None,
    ray: Ray = None,
    overwrite: Overwrite = False,
) -> None:
    """Write Megatron .bin and .idx shards, which a job takes as a source."""
    from outlast.corpus_console import located, running, say
    from outlast_corpus.pipeline import shards
    from outlast_corpus.pipeline.corpus_file import anchored_tokenizer

    found, output = located(inputs, output, text_field)
    with running(workers, ray, overwrite) as session:
        named = shards.NamedTokenizer.checked(anchored_tokenizer(tokenizer, os.getcwd()), end_token)
        counts = shards.tokenize(found, output, named, session)
    say(f"{output} holds {sum(counts):,} tokens")


@corpus.command()
def build(
    file: Annotated[Path, typer.Argument(metavar="CORPUS.yaml", show_default=False)],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="PATH=VALUE", help="Change a field, as in weights.zh=0.4."),
    ] = None,
    workers: Workers = None,
    ray: Ray = None,
    overwrite: Overwrite = False,
) -> None:
    """Run all stages and weight the domains, ending in a `data:` block for a job."""
    from outlast.corpus_console import running, show_report
    from outlast_corpus.pipeline.build import build
    from outlast_corpus.pipeline.corpus_file import load_corpus

    spec = load_corpus(file, overrides or ())
    with running(workers, ray, overwrite, has_options=False) as session:
        report = build(spec, session)
    show_report(report, spec.output)
