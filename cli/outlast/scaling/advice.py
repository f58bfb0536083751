"""What `outlast scaling suggest` finds out, under the keys of its JSON and as text."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from outlast.plan import device_of, needed_tokenizer_size
from outlast_api.errors import InputError
from outlast_api.job import GROUP, VERSION, Job
from outlast_api.jobfile import load_link
from outlast_api.overrides import apply_override
from outlast_api.validation import parse_job
from outlast_core.planning.scaling_laws import Laws, model_scale
from outlast_core.scaling.own_laws import ChosenLaws
from outlast_core.scaling.suggestion import GPUS_PER_NODE, Adviser, Suggestion, with_gpus
from outlast_core.scaling.template import Template, check_flops

Figures = dict[str, Any]

# The preset lends only its vocabulary, and the length is replaced.
_PLACEHOLDER = {
    "apiVersion": f"{GROUP}/{VERSION}",
    "kind": "PretrainJob",
    "metadata": {"name": "suggested"},
    "spec": {
        "model": {"preset": "deepseek-llm-7b", "tokenizer": "tokenizer.json"},
        "data": {
            "sequenceLength": 4096,
            "sources": [{"uri": "data/train"}],
            "validation": [{"uri": "data/valid"}],
        },
        "training": {"steps": 1},
        "output": "runs/suggested",
    },
}


def template_job(like: Path | None, overrides: Sequence[str], only: str | None) -> Job:
    if like:
        return load_link(like, overrides, only).job
    return parse_job(reduce(apply_override, overrides, _PLACEHOLDER))


def suggestion_for(
    job: Job,
    laws: Laws,
    flops: float | None,
    days: float | None,
    gpus: int | None,
    gpu: str | None,
    keeps_nodes: bool,
) -> Suggestion:
    """For `flops` or for `days`. Unless it `keeps_nodes`, a job that names none gets enough."""
    template, nodes = Template.of(job), job.spec.nodes
    is_free = not (gpus or keeps_nodes or "nodes" in job.spec.model_fields_set)
    if gpus or is_free:
        template = with_gpus(template, gpus or 1, nodes.gpus_per_node or GPUS_PER_NODE)
        nodes = nodes.model_validate(template.resource["spec"]["nodes"])
    device = device_of(job.spec.model_copy(update={"nodes": nodes}), gpu)
    vocabulary = job.spec.model.as_preset.shape.vocab_size, needed_tokenizer_size(job.spec.model)
    adviser = Adviser(template, laws, device, job.spec.data.sequence_length, *vocabulary)
    if flops is not None:
        check_flops(flops)
        return adviser.on_enough_gpus(flops) if is_free else adviser.for_flops(flops)
    if is_free or device.is_cpu or days is None:
        raise InputError("--days needs --gpus, or a job with GPUs in --like")
    return adviser.for_days(days, nodes.count * nodes.gpus_per_node)


def figures_of(found: Suggestion, chosen: ChosenLaws) -> Figures:
    flops, laws, spec = found.flops, chosen.laws, found.template.job.spec
    resource, on_gpus = found.template.resource, bool(spec.nodes.gpus_per_node)
    figures = {
        "flops": flops,
        "flopsPerToken": laws.model_scale.at(flops),
        "tokens": laws.tokens.at(flops),
        "batchTokens": laws.batch_tokens.at(flops),
        "learningRate": laws.learning_rate.at(flops),
        "shape": resource["spec"]["model"]["shape"],
        "shapeFlopsPerToken": model_scale(found.model, spec.data.sequence_length),
        "parameters": found.model.parameters,
        "steps": found.training.steps,
        "device": found.plan.work and found.plan.work.device.name,
        "gpus": spec.nodes.count * spec.nodes.gpus_per_node,
        "days": found.days if on_gpus else None,
        "warnings": chosen.warnings(flops),
        "job": resource,
    }
    if (fit := chosen.loss) and fit.loss:
        interval = fit.loss.interval_at(flops)
        figures |= {"lossName": fit.loss_name, "loss": fit.loss.at(flops), "lossInterval": interval}
    return figures


def comments_of(figures: Figures, has_data: bool) -> str:
    spec = figures["job"]["spec"]
    training = spec["training"]
    batch_tokens = training["globalBatchSize"] * spec["data"].get("sequenceLength", 4096)
    rows = {
        "FLOPs per token": (figures["flopsPerToken"], figures["shapeFlopsPerToken"]),
        "Tokens": (figures["tokens"], training["tokens"]),
        "Tokens in a batch": (figures["batchTokens"], batch_tokens),
        "Learning rate": (figures["learningRate"], training["learningRate"]),
    }
    size = f"{figures['parameters']:,} parameters, {figures['steps']:,} steps"
    if figures["days"]:
        size += f", about {figures['days']:.3g} days on {figures['gpus']:,} {figures['device']}"
    lines = [
        f"{f'For {figures["flops"]:.3g} FLOPs':<20}{'the laws':>12}{'this job':>12}",
        *(f"{label:<20}{law:>12.4g}{own:>12.4g}" for label, (law, own) in rows.items()),
        size,
    ]
    if "loss" in figures:
        low, high = figures["lossInterval"]
        name = " ".join(figures["lossName"].split())
        lines.append(f"Predicted {name}: {figures['loss']:.4g} (95%: {low:.4g} to {high:.4g})")
    lines += [f"Warning: {warning}" for warning in figures["warnings"]]
    if not has_data:
        lines.append("Put in your own tokenizer, vocabSize, data and output.")
    return "".join(f"# {line}\n" for line in lines)
