"""Checks a job before any pod is made, for what the CRD's schema cannot."""

import posixpath
from pathlib import PurePosixPath

from outlast_api.errors import InputError
from outlast_api.job import Job
from outlast_api.validation import parse_job
from outlast_operator.identity import Json
from outlast_operator.pod_templates import PodFactory, main_container

# Linux refuses to start a process with a variable of 128 KiB.
MAX_JOB_BYTES = 120_000

_SHORT_LIVED_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI"}


def read_job(resource: Json) -> Job:
    """Raises InputError. The result has none of the metadata that Kubernetes adds."""
    essence = {key: resource[key] for key in ("apiVersion", "kind", "spec")}
    job = parse_job(essence | {"metadata": {"name": resource["metadata"]["name"]}})
    for field, uri in job.spec.locations():
        path = _local_path(uri)
        if path is not None and not path.startswith("/"):
            example = f"hf://{uri}" if field == "spec.model.weights" else "s3://bucket/folder"
            raise InputError(
                f"{field}: {uri} is a relative path, which means nothing in a pod; "
                f"give a URI such as {example}, or an absolute path on a volume"
            )
    return job


def check_pods(factory: PodFactory) -> None:
    """Raises InputError if the job's pods could not start, or would take its result with them."""
    pods = {"head": factory.pod("head", 0), "worker": factory.pod("worker", 0)}
    size = max(len(str(each.get("value")).encode()) for each in main_container(pods["head"])["env"])
    if size > MAX_JOB_BYTES:
        raise InputError(
            f"spec: is {size:,} bytes as JSON, and the limit is {MAX_JOB_BYTES:,}; "
            "name folders or globs in place of single files"
        )
    output = factory.job.spec.output
    if output.startswith("memory://"):
        raise InputError(
            f"spec.output: {output} would vanish with the pods; use s3://bucket/folder"
        )
    path = _local_path(output)
    for role, pod in pods.items():
        if path is not None and not _outlives(pod, path):
            raise InputError(
                f"spec.output: {output} would vanish with the pods; give a URI such as "
                f"s3://bucket/folder, or mount a writable shared volume there in spec.pods.{role}"
            )


def _local_path(uri: str) -> str | None:
    path = uri.removeprefix("file://").removeprefix("local://")
    return None if "://" in path else path


def _outlives(pod: Json, path: str) -> bool:
    """Whether what the pod writes at `path` is still there after the pod."""
    folder = PurePosixPath(posixpath.normpath(path))
    mounts = {
        PurePosixPath(str(mount.get("mountPath"))): mount
        for mount in main_container(pod)["volumeMounts"]
    }
    mount = next((mounts[each] for each in (folder, *folder.parents) if each in mounts), None)
    if mount is None or mount.get("readOnly"):
        return False
    # A volume that names no source is an emptyDir.
    return any(
        volume["name"] == mount["name"] and volume.keys() - {"name"} - _SHORT_LIVED_VOLUMES
        for volume in pod["spec"]["volumes"]
    )
