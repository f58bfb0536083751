"""What a Ray Train worker tells its fork server."""

from pathlib import Path
from typing import ClassVar

from outlast_api.schema import Record
from outlast_core.planning.devices import Device


class WorkerSettings(Record):
    VARIABLE: ClassVar[str] = "OUTLAST_WORKER"

    agent_socket: Path
    log_socket: Path
    device: Device
    gpu_index: int | None
    threads: int
