"""A node's Ray Train run: one worker for each GPU, which keeps a fork server alive."""

import os
import subprocess
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray._private.utils import get_num_cpus
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from outlast_core.machine import cores
from outlast_core.planning.devices import Device, cpu_device, detected_gpu
from outlast_runtime import processes
from outlast_runtime.ray_launch import RaySettings
from outlast_runtime.worker_settings import WorkerSettings

# After this many, the agent starts the node's Ray afresh.
_WORKER_RESTARTS = 3


class OwnNodeScaling(FixedScalingPolicy):
    """Asks nothing of Ray's autoscaler, whose actor on the head each node would wait for."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class NodeTrainer(DataParallelTrainer):
    """Unlike TorchTrainer, makes no process group: each attempt forms its own, job-wide."""

    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner would cost the head 120 MiB for each node, and outlive that node. The
        # other starts a process to manage datasets, of which there are none.
        unused = PlacementGroupCleanerCallback, DatasetsCallback
        return [c for c in super()._create_default_callbacks() if not isinstance(c, unused)]

    def _initialize_and_run_controller(self, **settings: Any) -> Any:
        settings["scaling_policy"] = OwnNodeScaling(settings["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**settings)


def fit(settings: RaySettings, label: dict[str, str]) -> None:
    NodeTrainer(
        keep_fork_server,
        train_loop_config={"settings": settings.model_dump_json()},
        scaling_config=ScalingConfig(
            num_workers=settings.workers, use_gpu=settings.use_gpu, label_selector=label
        ),
        run_config=RunConfig(  # type: ignore[arg-type]  # Ray's annotation names its old class
            name=settings.folder.name,
            storage_path=str(settings.folder / "runs"),
            failure_config=FailureConfig(max_failures=_WORKER_RESTARTS),
        ),
    ).fit()


def keep_fork_server(config: dict[str, str]) -> None:
    """The body of a Ray Train worker. Ray's threads make this process itself unsafe to fork."""
    node = RaySettings.model_validate_json(config["settings"])
    sharers = node.workers * node.colocated
    gpu = str(ray.get_gpu_ids()[0]) if node.use_gpu else None
    memory = get_system_memory() // sharers
    settings = WorkerSettings(
        agent_socket=node.agent_socket,
        log_socket=node.log_socket,
        device=_describe_gpu(gpu, memory) if gpu else cpu_device(memory),
        gpu_index=os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(gpu) if gpu else None,
        # Ray counts a container's CPU limit, but not the cores that a process is pinned to.
        threads=max(1, min(int(get_num_cpus()), cores()) // sharers),
    )
    environment = {WorkerSettings.VARIABLE: settings.model_dump_json()}
    status = processes.spawn("outlast_runtime.fork_server", environment).wait()
    raise RuntimeError(f"the fork server exited with status {status}")


def _describe_gpu(gpu: str, host_memory_bytes: int) -> Device:
    query = ["--query-gpu=name,memory.total", "--format=csv,noheader,nounits", f"--id={gpu}"]
    name, mebibytes = subprocess.check_output(["nvidia-smi", *query], text=True).rsplit(",", 1)
    return detected_gpu(name.strip(), int(mebibytes) * 2**20, host_memory_bytes)
