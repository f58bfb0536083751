"""Starts Ray in a child process, since a process that joins Ray dies with it."""

import ipaddress
import shutil
import tempfile
from pathlib import Path

from outlast_api.launch import Settings
from outlast_runtime import processes


class RaySettings(Settings):
    folder: Path
    gcs_address: str
    """Where the head listens. With no `workers`, this process is that head."""
    workers: int = 0
    use_gpu: bool = False
    colocated: int = 1

    @property
    def agent_socket(self) -> Path:
        return self.folder / "agent"

    @property
    def log_socket(self) -> Path:
        return self.folder / "prints"


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="ray"))


class RayProcess:
    """Owns `settings.folder`."""

    def __init__(self, settings: RaySettings) -> None:
        self.settings = settings
        environment = settings.to_environment() | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": settings.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Snapshots fill memory on purpose, and Ray would kill workers for it.
            "RAY_memory_monitor_refresh_ms": "0",
            # Ray's default of 15 lets any other process on the machine starve the ranks.
            "RAY_worker_niceness": "0",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            # NCCL needs each worker to see its neighbours' GPUs.
            "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1",
        }
        if ipaddress.ip_address(settings.address).is_loopback:
            # Otherwise Ray swaps loopback for the machine's outside address, and listens there.
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        self._process = processes.spawn("outlast_runtime.ray_node", environment)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        processes.kill(self._process)
        shutil.rmtree(self.settings.folder, ignore_errors=True)
