"""`spec.pods`: what only a job on Kubernetes needs."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from outlast_api.schema import Section, Text, field_error

CONTAINER = "outlast"
"""The name by which a template refers to the container that trains."""

ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")]


class TemplateMetadata(Section):
    """Labels and annotations to add to a pod."""

    labels: dict[str, str] = {}
    """Labels to add."""
    annotations: dict[str, str] = {}
    """Annotations to add."""


class PodTemplate(Section):
    """Any part of a pod, merged over the defaults."""

    metadata: TemplateMetadata = TemplateMetadata.model_construct()
    """Labels and annotations to add."""
    spec: dict[str, Any] = {}
    """Any part of a Kubernetes PodSpec. The container that trains is named `outlast`."""

    @model_validator(mode="after")
    def _check_merged_lists(self) -> Self:
        """Checks only what merging relies on. Kubernetes checks the merged pod."""
        _named_items(self.spec, "volumes", "spec")
        for index, container in enumerate(_named_items(self.spec, "containers", "spec")):
            for key in "env", "volumeMounts":
                _named_items(container, key, f"spec.containers[{index}]")
        return self


def _named_items(parent: dict[str, Any], key: str, path: str) -> list[dict[str, Any]]:
    items = parent.get(key, [])
    if not isinstance(items, list):
        raise field_error(f"{path}.{key}", "should be a list")
    for index, item in enumerate(items):
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            hint = f"; the one that trains is {CONTAINER}" if key == "containers" else ""
            raise field_error(f"{path}.{key}[{index}]", f"needs a name{hint}")
    return items


class PodsSpec(Section):
    """The job's pods on Kubernetes. `outlast run` ignores this."""

    image: Text | None = None
    """The training image. Default: the chart's."""
    credentials_secret: ObjectName | None = None
    """A Secret in the job's namespace whose keys become environment variables of every pod, such
    as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."""
    service_account_name: ObjectName | None = None
    """The service account of every pod, for a cloud's workload identity."""
    gang: Literal["volcano", "coscheduling", "none"] | None = None
    """A scheduler that places the workers that the job needs all at once, or none of them.
    Default: the chart's, else none."""
    head: PodTemplate = PodTemplate.model_construct()
    """Any part of the head's pod, merged over the chart's defaults."""
    worker: PodTemplate = PodTemplate.model_construct()
    """Any part of each worker's pod, merged over the chart's defaults."""
