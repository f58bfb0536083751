"""One node of the job's Ray cluster: the head, or a raylet with its own Ray Train run.

Ray Train restarts all of a run's workers when one dies. With a run for each node, the loss of
one node leaves the others' workers warm.
"""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections import deque
from pathlib import Path
from typing import Any

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from outlast_runtime import processes
from outlast_runtime.log_relay import print_to_agent
from outlast_runtime.ray_launch import RaySettings

# Ray's minimum is 75 MiB. No tensor goes through the object store.
_OBJECT_STORE_BYTES = 80 * 2**20
_LABEL = "outlast.dev/node"
_LAST_LINES = 20


def start_ray(settings: RaySettings, **parameters: Any) -> Node:
    """Does what `ray start` does, which refuses to put a second node on 127.0.0.1."""
    return Node(
        RayParams(
            node_ip_address=settings.address,
            temp_dir=str(settings.folder),
            # Ray's own names for these come close to the 107 bytes that a socket's path may have.
            raylet_socket_name=str(settings.folder / "raylet"),
            plasma_store_socket_name=str(settings.folder / "plasma"),
            num_cpus=settings.workers,
            num_gpus=settings.workers if settings.use_gpu else 0,
            object_store_memory=_OBJECT_STORE_BYTES,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=0,
            **parameters,
        ),
        head=not settings.workers,
    )


def exit_with_ray(node: Node) -> None:
    # Only these two: with the dashboard off, its process may exit.
    while not (dead := {"gcs_server", "raylet"} & {kind for kind, _ in node.dead_processes()}):
        time.sleep(0.2)
    # Ray's own files are about to be deleted.
    with contextlib.suppress(OSError):
        for kind in dead:
            print(f"Ray's {kind} has died")
            for file in sorted(Path(node.get_logs_dir_path()).glob(f"{kind}.*")):
                with file.open(errors="replace") as lines:
                    print(*deque(lines, _LAST_LINES), sep="", end="")
    processes.exit_with_descendants(1)


def run_head(settings: RaySettings) -> None:
    port = int(settings.gcs_address.rpartition(":")[2])
    node = start_ray(
        settings,
        gcs_server_port=port,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    (settings.folder / "ready").touch()
    exit_with_ray(node)


def run_workers(settings: RaySettings) -> None:
    # Not at the top: the head has no use for Ray Train, which takes a second to import.
    from outlast_runtime.worker_group import fit

    label = {_LABEL: uuid.uuid4().hex}
    node = start_ray(settings, gcs_address=settings.gcs_address, labels=label)
    # Ray's driver would take a quarter of a minute to notice.
    threading.Thread(target=exit_with_ray, args=(node,), daemon=True).start()
    # The folder tells this raylet from others on the same machine.
    ray.init(
        settings.gcs_address, _node_ip_address=settings.address, _temp_dir=str(settings.folder)
    )
    fit(settings, label)


def main() -> None:
    processes.when_orphaned(lambda: processes.exit_with_descendants(1))
    settings = RaySettings.from_environment(os.environ)
    try:
        (run_workers if settings.workers else run_head)(settings)
    except Exception:
        # A head has no agent, so there this is a plain print.
        print_to_agent(settings.log_socket)
        logging.getLogger("outlast").exception("Ray has failed")
    processes.exit_with_descendants(1)


if __name__ == "__main__":
    main()
