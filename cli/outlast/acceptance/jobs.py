"""The job of an acceptance run, and its synthetic data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_api.job import GROUP, NO_TOKEN_CACHE, VERSION, Job
from outlast_api.model_spec import Shape
from outlast_api.overrides import apply_override
from outlast_api.pod_spec import CONTAINER
from outlast_api.validation import parse_job
from outlast_core import storage
from outlast_core.data.megatron import dtype_for, index_bytes
from outlast_core.output.link import MEASURE_LINK
from outlast_core.planning.resolve import estimate_batch_size
from outlast_operator.merging import merge

Json = dict[str, Any]

KIND = "PretrainJob"
FEWEST_NODES = 2
DEFAULT_GPUS = 8
# A job is stopped once it has shown enough, so it never ends before its pod is deleted.
_ENDLESS_STEPS = 10**6
# Adam moves a layer's output in proportion to its width. This rate over the width is enough to
# show a wrong state, and too gentle for rounding to grow.
_RATE_TIMES_WIDTH = 0.0128
_TOKENS = 2**22
_QUEUE_LABELS = "kueue.x-k8s.io/"
_HEAD = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND}


def default_job(nodes: int | None, gpus_per_node: int | None, overrides: Sequence[str]) -> Job:
    """What is borrowed from when there is no job file."""
    gpus = DEFAULT_GPUS if gpus_per_node is None else gpus_per_node
    preset, length, precision = ("deepseek-llm-7b", 4096, "bf16") if gpus else ("tiny", 128, "fp32")
    count = nodes or FEWEST_NODES
    batch_size = count * (8 * gpus or 4)
    spec = {
        "model": {"preset": preset},
        "data": {"sequenceLength": length, "sources": [{"uri": "unused"}]},
        "training": {"steps": 1, "globalBatchSize": batch_size, "precision": precision},
        "nodes": {"count": count, "gpusPerNode": gpus},
        "output": "unused",
    }
    resource: Json = _HEAD | {"metadata": {"name": "default"}, "spec": spec}
    for override in overrides:
        resource = apply_override(resource, override)
    return parse_job(resource)


@dataclass(frozen=True)
class TrialJobs:
    """Two jobs of one result, which keep all their files in `folder`."""

    name: str
    folder: str
    labels: dict[str, str]
    spec: Json

    def output(self, role: str) -> str:
        return storage.join(self.folder, role)

    def bulk(self, *roles: str) -> list[str]:
        """The folders of the data and the checkpoints."""
        checkpoints = (storage.join(self.output(role), "checkpoints") for role in roles)
        return [storage.join(self.folder, "data"), *checkpoints]

    def job(self, role: str, measures_link: bool = False) -> Job:
        env = [{"name": MEASURE_LINK, "value": "1"}]
        asking = {"pods": {"worker": {"spec": {"containers": [{"name": CONTAINER, "env": env}]}}}}
        spec = merge(self.spec, {"output": self.output(role)}, asking if measures_link else {})
        metadata = {"name": f"{self.name}-{role}", "labels": self.labels}
        return parse_job(_HEAD | {"metadata": metadata, "spec": spec})

    def write_data(self) -> None:
        """Ids fall off by Zipf's law, so that there is something to learn from the first step."""
        vocabulary = self.spec["model"]["shape"]["vocabSize"]
        odds = 1 / np.arange(1, vocabulary + 1)
        ids = np.random.default_rng(0).choice(vocabulary, _TOKENS, p=odds / odds.sum())
        dtype, prefix = dtype_for(vocabulary), self.spec["data"]["sources"][0]["uri"]
        try:
            storage.write(f"{prefix}.bin", ids.astype(dtype).tobytes())
            storage.write(f"{prefix}.idx", index_bytes(np.array([_TOKENS]), dtype))
        except (FileNotFoundError, storage.StoreUnavailableError) as error:
            raise InputError(f"--output: cannot write there from this machine: {error}") from None


def trial_jobs(
    real: Job,
    model: Architecture,
    *,
    name: str,
    prefix: str,
    nodes: int | None,
    gpus_per_node: int | None,
    deadline_seconds: int,
) -> TrialJobs:
    """Jobs with the model's shape, the nodes and the pods of `real`. Raises InputError."""
    spec, folder = real.spec, storage.join(prefix, name)
    count = nodes or max(spec.nodes.count, FEWEST_NODES)
    gpus = spec.nodes.gpus_per_node if gpus_per_node is None else gpus_per_node
    workers = None if gpus else spec.nodes.workers_per_node
    borrowed = spec.model_dump(
        mode="json", include={"pods", "parallelism"}, exclude_unset=True, exclude_none=True
    )
    # Each node then has the work that it has in the real job.
    batch_size = math.ceil(estimate_batch_size(spec, model) * count / spec.nodes.count)
    own = {
        "model": {"shape": model.model_dump(include=set(Shape.model_fields))},
        "data": {
            "sequenceLength": spec.data.sequence_length,
            "sources": [{"uri": storage.join(folder, "data", "tokens")}],
        },
        "training": {
            "steps": _ENDLESS_STEPS,
            "globalBatchSize": batch_size,
            "learningRate": _RATE_TIMES_WIDTH / model.hidden_size,
            "schedule": {"type": "constant", "warmupSteps": 0},
            "precision": spec.training.precision,
        },
        # Every step is taken on all nodes, so the deleted pod must be replaced.
        "nodes": {"count": count, "min": count, "gpusPerNode": gpus, "workersPerNode": workers},
        "checkpoint": {"maxInterval": spec.checkpoint.max_interval, "keep": 1},
        "recovery": {"onLossSpike": "alert"},
        "tokenCache": NO_TOKEN_CACHE,
        # In case the command is killed before it has deleted them.
        "activeDeadlineSeconds": deadline_seconds,
    }
    labels = (real.metadata.model_extra or {}).get("labels") or {}
    if not isinstance(labels, dict):
        raise InputError("metadata.labels: should be a mapping")
    queue = {key: value for key, value in labels.items() if str(key).startswith(_QUEUE_LABELS)}
    return TrialJobs(name, folder, queue, borrowed | own)
