"""Chooses a layout for the nodes at hand. It changes a job's speed, never its result."""

from itertools import islice

from pydantic import InstanceOf

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.schema import Record
from outlast_core.planning.candidates import Candidates, candidates_of
from outlast_core.planning.devices import Device
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import peak_bytes
from outlast_core.planning.refusal import refusal
from outlast_core.planning.resolve import mean_sample_tokens
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.search import ranked
from outlast_core.planning.step_time import step_seconds
from outlast_core.planning.workload import Workload, workload_of


class NothingFitsError(InputError):
    """No layout fits on these nodes. The message says what would."""


class Plan(Record):
    layout: Layout
    nodes: int
    """The nodes that hold a worker of the layout."""
    memory_bytes: int
    """The peak of the fullest worker."""
    step_seconds: float
    mfu: float
    """The model's FLOPs as a share of the peak of every device on those nodes."""
    work: InstanceOf[Workload] | None = None
    """What the figures were estimated for."""


def plan_layout(
    spec: JobSpec,
    model: Architecture,
    global_batch_size: int,
    nodes: int,
    device: Device,
    sample_tokens: float | None = None,
) -> Plan:
    """The best layout on at most `nodes` nodes, whatever spec.nodes.count and min say.

    `sample_tokens` is the mean size of a conversation or pair. Default: the largest.
    """
    work = workload_of(spec, model, global_batch_size, device, sample_tokens)
    return best_plans(candidates_of(spec, work), nodes, most=1)[0]


def plan_job(spec: JobSpec, job: ResolvedJob, nodes: int, device: Device) -> Plan:
    """`plan_layout` for a job whose data is prepared."""
    sample_tokens = None if job.objective == "pretrain" else float(mean_sample_tokens(job.data))
    return plan_layout(
        spec, job.model, job.training.global_batch_size, nodes, device, sample_tokens
    )


def best_plans(candidates: Candidates, nodes: int, most: int) -> list[Plan]:
    """The choice, and then the next best that differ in TP or PP."""
    layouts = list(islice(ranked(candidates, nodes), most))
    if not layouts:
        raise NothingFitsError(refusal(candidates, nodes))
    return [plan_of(candidates.work, layout) for layout in layouts]


def plan_of(work: Workload, layout: Layout) -> Plan:
    nodes, seconds = work.nodes(layout), step_seconds(work, layout)
    return Plan(
        layout=layout,
        nodes=nodes,
        memory_bytes=peak_bytes(work, layout),
        step_seconds=seconds,
        mfu=work.model_flops / (seconds * nodes * work.workers_per_node * work.peak_flops),
        work=work,
    )
