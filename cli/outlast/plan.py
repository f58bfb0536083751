"""`outlast plan`."""

import json
import textwrap
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from outlast.extras import require_train_extra
from outlast.options import JobFile, OnlyJob, Overrides
from outlast_api.architecture import Architecture
from outlast_api.chains import Link
from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.jobfile import load_jobs
from outlast_api.model_spec import BYTE_TOKENIZER, ModelSpec
from outlast_api.training_spec import SAMPLE_NAMES
from outlast_core.machine import memory_bytes
from outlast_core.planning.devices import DEFAULT_GPU, GPU_NAMES, Device, cpu_device, known_gpu

Gpu = Annotated[
    str | None,
    typer.Option(help=f"One of {', '.join(GPU_NAMES)}. Default: {DEFAULT_GPU}.", metavar="NAME"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object for each job.")]


def plan(
    job_file: JobFile,
    overrides: Overrides = None,
    only: OnlyJob = None,
    gpu: Gpu = None,
    as_json: AsJson = False,
) -> None:
    """Show the layout that each job would train in, with its memory and speed. Reads no data."""
    links = load_jobs(job_file, overrides or (), only)
    for link in links:
        spec = link.job.spec
        figures = _figures(spec, _model(link), _device(spec, gpu))
        if as_json:
            print(json.dumps(figures | {"kind": link.job.kind, "name": link.job.metadata.name}))
        elif len(links) > 1:
            print(f"{link.job.reference}\n{textwrap.indent(_table(spec, figures), '  ')}")
        else:
            print(_table(spec, figures))


def _model(link: Link) -> Architecture:
    """All jobs of a chain have the model of the first, so none of them need have run."""
    # Here, so that the other commands start without fsspec.
    from outlast_core.planning.origin import pin_origin
    from outlast_core.planning.resolve import check_given_model, resolve_model

    first = link.lineage[0].spec
    origin = pin_origin(first)
    model = origin.model if origin else resolve_model(first, _tokenizer_size(first.model))
    check_given_model(link.job.spec, model)
    return model


def _device(spec: JobSpec, gpu: str | None) -> Device:
    if spec.nodes.gpus_per_node:
        return known_gpu(gpu or DEFAULT_GPU)
    if gpu:
        raise InputError(
            f"--gpu {known_gpu(gpu).name}: this job trains on CPUs; "
            "add --set spec.nodes.gpusPerNode=8, or however many a node has"
        )
    return cpu_device(memory_bytes() // spec.nodes.workers)


def _figures(spec: JobSpec, model: Architecture, device: Device) -> dict[str, Any]:
    from outlast_core.planning.planner import plan_layout
    from outlast_core.planning.resolve import (
        estimate_batch_size,
        has_known_length,
        resolve_training,
    )

    batch_size = estimate_batch_size(spec, model)
    chosen = plan_layout(spec, model, batch_size, spec.nodes.count, device)
    return {
        "parameters": model.parameters,
        "steps": resolve_training(spec, model, None).steps if has_known_length(spec) else None,
        "globalBatchSize": batch_size,
        "device": device.name,
        "nodes": chosen.nodes,
        "dp": chosen.layout.dp,
        "tp": chosen.layout.tp,
        "pp": chosen.layout.pp,
        "stageLayers": chosen.layout.stage_layers,
        "microBatchSize": chosen.layout.micro_batch_size,
        "recompute": chosen.layout.recompute,
        "memoryGiB": round(chosen.memory_bytes / 2**30, 2),
        "stepSeconds": float(f"{chosen.step_seconds:.4g}"),
        "mfu": float(f"{chosen.mfu:.3g}"),
    }


def _tokenizer_size(model: ModelSpec) -> int:
    """0 if the shape has a vocabulary, since the tokenizer may then be out of reach."""
    from outlast_core.data.tokenizer import tokenizer_size

    if model.as_preset.shape.vocab_size:
        return 0
    if model.tokenizer not in (None, BYTE_TOKENIZER) and not find_spec("tokenizers"):
        require_train_extra()
    return tokenizer_size(model)


def _table(spec: JobSpec, figures: dict[str, Any]) -> str:
    steps = f"{figures['steps']:,}" if figures["steps"] else "depend on the size of the data"
    batch, length, bound = f"{figures['globalBatchSize']:,}", spec.data.sequence_length, ""
    if spec.objective == "pretrain":
        batch += f" x {length:,} tokens"
    else:
        batch += f" {SAMPLE_NAMES[spec.objective]}"
        batch += "" if spec.training.global_batch_size else ", or fewer with little data"
        bound = f", if every conversation has {length:,} tokens"
    rows = {
        "Parameters": f"{figures['parameters']:,}",
        "Steps": steps,
        "Global batch": batch,
        "Nodes": f"{figures['nodes']} of {spec.nodes.count}, "
        f"each with {spec.nodes.workers} x {figures['device']}",
        "Layout": "DP {dp}, TP {tp}, PP {pp}".format(**figures),
        "Stage layers": ", ".join(map(str, figures["stageLayers"])),
        "Micro-batch": figures["microBatchSize"],
        "Recompute": figures["recompute"],
        "Memory": f"{figures['memoryGiB']:.1f} GiB for each worker (estimate)",
        "Step": f"{figures['stepSeconds']:.3g} s at {figures['mfu']:.0%} MFU (estimate{bound})",
    }
    return "\n".join(f"{name:<14}{value}" for name, value in rows.items())
