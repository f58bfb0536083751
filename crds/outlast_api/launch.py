"""How a head or a node is started, by the operator and by `outlast run` alike.

Settings travel in environment variables. Both processes exit with 0 after SIGTERM, once the
job's state is saved. A supervisor whose job has ended keeps answering until then.
"""

from collections.abc import Mapping
from typing import Self

from pydantic import ConfigDict

from outlast_api.schema import Record

SUPERVISOR_MODULE = "outlast_runtime.supervisor"
AGENT_MODULE = "outlast_runtime.agent"

CONTROL_PORT = 8470
"""Serves `POST /report` and the agents, to callers with `Authorization: Bearer TOKEN`."""
METRICS_PORT = 8471
"""Serves `/metrics` and `/healthz` to anyone."""
RAY_PORT = 6379


def variable(setting: str) -> str:
    return f"OUTLAST_{setting.upper()}"


class Settings(Record):
    # An error would quote the token.
    model_config = ConfigDict(hide_input_in_errors=True)

    token: str
    """The job's secret, for Outlast's ports and for Ray."""
    address: str
    """The IP address on which this process listens, and at which the others reach it."""
    job_name: str | None = None
    """For the log."""

    def to_environment(self) -> dict[str, str]:
        return {variable(name): str(value) for name, value in self if value is not None}

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        present = [name for name in cls.model_fields if variable(name) in environment]
        return cls.model_validate({name: environment[variable(name)] for name in present})


class HeadSettings(Settings):
    job: str
    """The job resource, as JSON."""
    namespace: str = ""
    """The job's, on Kubernetes."""
    checkpoint_seen: int | None = None
    """A checkpoint's step that the job has reported. If the output then holds no checkpoint,
    the job fails rather than start again from step 0."""
    edited_at_step: int | None = None
    """The step that the job showed when its spec was changed. An edit of later steps stands even
    if the job has passed them since: it takes them again."""
    parent_output: str | None = None
    """The output of the job that `model.fromJob` names."""
    nodes_since: float | None = None
    """The Unix time since which the job has held nodes without a break, if it holds any."""
    control_port: int = CONTROL_PORT
    metrics_port: int = METRICS_PORT
    ray_port: int = RAY_PORT


class NodeSettings(Settings):
    node: str
    """Unique among the job's nodes, and never used again: on Kubernetes, the pod's name."""
    machine: str
    """What failures are held against: on Kubernetes, the name of the pod's Node."""
    supervisor: str
    """`http://HOST:CONTROL_PORT`. It may be down or not resolve yet; the agent keeps trying."""
    snapshot_folder: str = "/dev/shm/outlast"
    colocated: int = 1
    """How many nodes share this machine's cores and memory."""
