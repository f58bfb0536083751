"""`outlast plan`."""

import json
import textwrap
from importlib.util import find_spec
from typing import Annotated

import typer

from outlast.dry_run import dry_run_figures
from outlast.extras import require_train_extra
from outlast.options import JobFile, OnlyJob, Overrides
from outlast_api.architecture import Architecture
from outlast_api.chains import Link
from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.jobfile import load_jobs
from outlast_api.model_spec import BYTE_TOKENIZER, ModelSpec
from outlast_core.machine import memory_bytes
from outlast_core.planning.devices import DEFAULT_GPU, GPU_NAMES, Device, cpu_device, known_gpu
from outlast_core.planning.host_memory import pod_memory

Gpu = Annotated[
    str | None,
    typer.Option(help=f"One of {', '.join(GPU_NAMES)}. Default: {DEFAULT_GPU}.", metavar="NAME"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object for each job.")]
DryRun = Annotated[
    bool,
    typer.Option("--dry-run", help="Also run a step on fake tensors, for each stage's memory."),
]

_LAYOUTS_SHOWN = 4


def plan(
    job_file: JobFile,
    overrides: Overrides = None,
    only: OnlyJob = None,
    gpu: Gpu = None,
    as_json: AsJson = False,
    dry_run: DryRun = False,
) -> None:
    """Show the layout that each job would train in, with its memory and speed. Reads no data."""
    # Here, so that the other commands start without fsspec.
    from outlast.plan_figures import figures_of
    from outlast.plan_text import text_of
    from outlast_core.planning.candidates import candidates_of
    from outlast_core.planning.estimate import estimate_steps
    from outlast_core.planning.origin import inherited_job
    from outlast_core.planning.planner import best_plans
    from outlast_core.planning.workload import workload_of

    links = load_jobs(job_file, overrides or (), only)
    for link in links:
        spec, model = link.job.spec, model_of(link)
        inherited = inherited_job(spec)
        estimate = estimate_steps(spec, model, inherited.branch if inherited else None)
        work = workload_of(spec, model, estimate.batch_size, device_of(spec, gpu))
        candidates = candidates_of(spec, work)
        plans = best_plans(candidates, spec.nodes.count, _LAYOUTS_SHOWN)
        figures = figures_of(spec, estimate, candidates, plans)
        if dry_run:
            figures["dryRun"] = dry_run_figures(work, plans[0].layout)
        if as_json:
            print(json.dumps(figures | {"kind": link.job.kind, "name": link.job.metadata.name}))
        elif len(links) > 1:
            print(f"{link.job.reference}\n{textwrap.indent(text_of(spec, figures), '  ')}")
        else:
            print(text_of(spec, figures))


def model_of(link: Link) -> Architecture:
    """All jobs of a chain have the model of the first, so none of them need have run."""
    from outlast_core.planning.origin import inherited_job, pin_origin
    from outlast_core.planning.resolve import check_given_model, resolve_model

    first = link.lineage[0].spec
    origin = inherited_job(first) or pin_origin(first)
    model = origin.model if origin else resolve_model(first, needed_tokenizer_size(first.model))
    check_given_model(link.job.spec, model)
    return model


def device_of(spec: JobSpec, gpu: str | None) -> Device:
    if spec.nodes.gpus_per_node:
        limit = pod_memory(spec.pods.worker).limit
        host = {"host_memory_bytes": limit and limit // spec.nodes.workers}
        return known_gpu(gpu or DEFAULT_GPU).model_copy(update=host)
    if gpu:
        raise InputError(
            f"--gpu {known_gpu(gpu).name}: this job trains on CPUs; "
            "add --set spec.nodes.gpusPerNode=8, or however many a node has"
        )
    return cpu_device(memory_bytes() // spec.nodes.workers)


def needed_tokenizer_size(model: ModelSpec) -> int:
    """0 if the shape has a vocabulary, since the tokenizer may then be out of reach."""
    from outlast_core.data.tokenizer import tokenizer_size

    if model.as_preset.shape.vocab_size:
        return 0
    if model.tokenizer not in (None, BYTE_TOKENIZER) and not find_spec("tokenizers"):
        require_train_extra()
    return tokenizer_size(model)
