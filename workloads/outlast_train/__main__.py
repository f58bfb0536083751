"""`torchrun -m outlast_train JOB.yaml`: the engine with no Ray, on a fixed set of workers."""

import argparse
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from outlast_api.errors import InputError, OutlastError
from outlast_api.job import JobSpec, NodesSpec
from outlast_api.jobfile import load_link
from outlast_api.quantities import parse_seconds
from outlast_core.attempt import Attempt
from outlast_core.data.changes import check_unchanged
from outlast_core.machine import memory_bytes
from outlast_core.output.checks import check_same_job, is_complete
from outlast_core.output.edits import check_edit, record_edit
from outlast_core.output.log import RunLog
from outlast_core.output.writer import RunWriter
from outlast_core.planning.devices import cpu_device, detected_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.planner import plan_job
from outlast_train.engine.loop import train
from outlast_train.model.export import export_model
from outlast_train.parallel.groups import join_world
from outlast_train.standalone import Opening, StandaloneHost


def run(spec: JobSpec) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if spec.nodes.gpus_per_node else None
    # torchrun's store outlives a restart of its workers.
    store = dist.PrefixStore(f"outlast-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    writer = None
    if rank == 0:
        log = RunLog(spec.output)
        check_same_job(log, spec)
        check_edit(log, spec)
        if is_complete(log):
            print(f"{spec.output} is already complete")
            store.set("opening", "")
        else:
            writer, opening = _open(spec, log, size, gpu)
            store.set("opening", opening.model_dump_json())
    if not (announced := store.get("opening")):
        return
    opening = Opening.model_validate_json(announced)
    attempt = opening.attempt
    device = join_world(store, rank, size, gpu.index if gpu else None)
    final = opening.resumed
    if not final or final.step < attempt.job.training.steps:
        interval = parse_seconds(spec.checkpoint.max_interval)
        with StandaloneHost(opening, store, writer, interval) as host:
            for number in signal.SIGTERM, signal.SIGINT:
                signal.signal(number, lambda *_: host.stop())
            train(attempt, host, device)
        final = host.saved
    dist.barrier()
    if final and final.step == attempt.job.training.steps:
        export_model(attempt.job, spec.output, final.uri(spec.output), rank, size)
        dist.barrier()
        if writer:
            writer.finish()
    dist.destroy_process_group()


def _open(
    spec: JobSpec, log: RunLog, size: int, gpu: torch.device | None
) -> tuple[RunWriter, Opening]:
    if not log.creation or (log.course.branch and not log.first_saved_step):
        raise InputError(f"{spec.output} is not prepared: run `outlast prepare` first")
    if edit := record_edit(log, spec):
        print(edit)
    check_unchanged(log.job.data, spec.output)
    layout = _plan(spec, log, size, gpu)
    writer = RunWriter(log, spec.checkpoint.keep, spec.checkpoint.keep_every)
    resumed = max(log.checkpoints, default=None)
    checkpoint = resumed.uri(spec.output) if resumed else None
    return writer, Opening(
        attempt=Attempt(
            job=log.job,
            output=spec.output,
            layout=layout,
            checkpoint=checkpoint,
            kept_steps=writer.kept_steps,
        ),
        epoch=log.epoch,
        number=writer.last_attempt + 1,
        nodes=size // int(os.environ["LOCAL_WORLD_SIZE"]),
        resumed=resumed,
    )


def _plan(spec: JobSpec, log: RunLog, size: int, gpu: torch.device | None) -> Layout:
    workers = int(os.environ["LOCAL_WORLD_SIZE"])
    if gpu:
        card = torch.cuda.get_device_properties(gpu)
        device = detected_gpu(card.name, card.total_memory)
    else:
        device = cpu_device(memory_bytes() // workers)
    nodes = NodesSpec.model_construct(count=size // workers, workers_per_node=workers)
    as_launched = spec.model_copy(update={"nodes": nodes})
    job = log.job.for_planning(log.saved_step + 1)
    layout = plan_job(as_launched, job, nodes.count, device).layout
    if layout.world_size != size:
        raise InputError(f"the layout ({layout}) has {layout.world_size} ranks, not {size}")
    return layout


def main() -> None:
    parser = argparse.ArgumentParser("torchrun -m outlast_train", description=__doc__)
    parser.add_argument("job_file", type=Path, metavar="JOB.yaml")
    parser.add_argument("--job", metavar="NAME", help="which job, if the file holds several")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    arguments = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun, or use `outlast run`")
    try:
        run(load_link(arguments.job_file, arguments.set, arguments.job).job.spec)
    except OutlastError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
