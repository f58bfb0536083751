"""Runs a function on several ranks, each forked from a server that has imported the engine."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from outlast_train.parallel.groups import join_world

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["outlast_train.engine.loop", "pytest"])


def outcomes_on_ranks(count, function, *arguments, backend="gloo"):
    """What each rank returned or raised."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for rank in range(count):
            ours, theirs = _FORKS.Pipe(duplex=False)
            place = (f"{folder}/store", backend, rank, count)
            job = (theirs, dict(os.environ), place, function, arguments)
            processes.append(_FORKS.Process(target=_run, args=job, daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            outcomes = {}
            while len(outcomes) < count:
                for pipe in wait([pipe for pipe in pipes if pipe not in outcomes]):
                    outcomes[pipe] = pickle.loads(pipe.recv_bytes())
            return [outcomes[pipe] for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()


def on_ranks(count, function, *arguments, backend="gloo"):
    """What each rank returned."""
    outcomes = outcomes_on_ranks(count, function, *arguments, backend=backend)
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if errors:
        # The others may only have lost their connection to the rank at fault.
        raise min(errors, key=lambda error: "gloo" in str(error))
    return outcomes


def _share_gpus(rank, count):
    gpus = torch.cuda.device_count()
    if count > gpus:
        # NCCL refuses two ranks on one GPU, unless it takes them for hosts that talk by socket.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
    return rank % gpus


def _run(pipe, environment, place, function, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store, backend, rank, count = place
    try:
        gpu = _share_gpus(rank, count) if backend == "nccl" else None
        join_world(dist.FileStore(store, count), rank, count, gpu)
        outcome = function(*arguments)
    except Exception as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    pipe.send_bytes(pickle.dumps(outcome))
    os._exit(0)
