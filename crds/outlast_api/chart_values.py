"""Prints the chart's values.schema.json. These models only describe; Helm does the checking."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from outlast_api.crd import Schema, structural_schema
from outlast_api.pod_spec import ObjectName, PodsSpec
from outlast_api.quantities import Duration
from outlast_api.schema import Section, Text

_NAME = r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_NAMESPACE = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_UNIQUE = Field(json_schema_extra={"uniqueItems": True})

LabelKey = Annotated[str, Field(pattern=rf"^([a-z0-9][-.a-z0-9]*/)?{_NAME}$")]
NamespaceName = Annotated[str, Field(pattern=rf"^{_NAMESPACE}$")]
OptionalNamespace = Annotated[str, Field(pattern=rf"^({_NAMESPACE})?$")]
Quantity = Annotated[
    str,
    WithJsonSchema({"type": ["string", "number"], "pattern": r"^[0-9.]+([mkMGTPE]|[KMGTPE]i)?$"}),
]
# `--set` makes a number of a tag that has only digits.
Tag = Annotated[str, WithJsonSchema({"type": ["string", "integer"], "pattern": r"^[-.\w]*$"})]


class Image(Section):
    registry: Annotated[str, Field(pattern=r"^([-.:\w]+(/[-.\w]+)*/?)?$")] = ""
    """Where outlast-operator and outlast-train are, with no https:// before it."""
    tag: Tag = ""
    """The tag of both. Default: the chart's appVersion."""
    pull_secrets: list[ObjectName] = []
    """Secrets to pull both with, in the operator's namespace and in each job's."""


class Resources(Section):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


class Affinity(Section):
    node_affinity: dict[str, Any] = {}
    pod_affinity: dict[str, Any] = {}
    pod_anti_affinity: dict[str, Any] = {}


class Toleration(Section):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    toleration_seconds: int | None = None


class Named(Section):
    name: Text


class Variable(Named):
    value: str = ""
    value_from: dict[str, Any] = {}


class Operator(Section):
    """The operator's own pod."""

    resources: Resources | None = None
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: list[Toleration] = []
    image_pull_secrets: list[Named] = []
    priority_class_name: str = ""
    pod_labels: dict[str, str] = {}
    pod_annotations: dict[str, str] = {}
    env: list[Variable] = []


class MonitoringObject(Section):
    enabled: bool | None = None
    """Default: whether the cluster has the Prometheus Operator's CRD for it."""
    namespace: OptionalNamespace = ""
    """Default: the operator's."""
    labels: dict[str, str] = {}
    """For the selector with which Prometheus finds it."""


class PodMonitors(MonitoringObject):
    interval: Annotated[str, Field(pattern=r"^(([1-9]|[1-5][0-9]|60)s|1m)$")] = "15s"
    """The time between two scrapes. The alerts need at least one a minute."""


class Alerts(MonitoringObject):
    disabled: list[Annotated[str, Field(pattern=r"^Outlast[A-Za-z]+$")]] = []
    """The names of alerts to leave out."""
    extra_labels: dict[str, str] = {}
    """Labels for every alert, for Alertmanager to route by."""
    runbook_url: Annotated[str, Field(pattern=r"^(https?://[^\s#]+)?$")] = ""
    """Where you publish docs/runbook.md. Each alert then links to its entry."""


class Dashboards(Section):
    enabled: bool = True
    namespace: OptionalNamespace = ""
    """Default: the operator's."""
    labels: dict[str, str] = {}
    """Those by which Grafana's sidecar finds their ConfigMaps."""
    annotations: dict[str, str] = {}


class Monitoring(Section):
    pod_monitors: PodMonitors | None = None
    alerts: Alerts | None = None
    dashboards: Dashboards | None = None


class Values(Section):
    image: Image
    operator: Operator
    watched_namespaces: Annotated[list[NamespaceName], _UNIQUE] = []
    """The namespaces whose jobs the operator runs. Empty for all."""
    topology_labels: Annotated[list[LabelKey], _UNIQUE] = []
    """The labels that say where a Node is, from the widest domain to the narrowest."""
    aggregate_roles: bool = True
    """Whether Kubernetes' roles view, edit and admin cover jobs."""
    start_timeout: Annotated[Duration, Field(json_schema_extra={"allOf": [{"pattern": "[1-9]"}]})]
    """How long a new job's head may be unable to start before the job fails."""
    pods: PodsSpec = PodsSpec.model_construct()
    """Defaults for every job's spec.pods."""
    monitoring: Monitoring | None = None
    """The objects for Prometheus and Grafana."""
    parents: dict[str, Any] = Field({}, alias="global")
    """What Helm passes to a subchart. Not used."""


def _for_helm(given: Schema, required: bool = True) -> Schema:
    """Unlike Kubernetes, Helm keeps unknown fields and nulls unless the schema says otherwise."""
    node = {key: value for key, value in given.items() if not key.startswith("x-kubernetes-")}
    for key in node.keys() & {"items", "additionalProperties"}:
        node[key] = _for_helm(node[key])
    if "properties" in node:
        node["properties"] = {
            name: _for_helm(field, name in node.get("required", ()))
            for name, field in node["properties"].items()
        }
        node["additionalProperties"] = "x-kubernetes-preserve-unknown-fields" in given
    if not required:
        types = node["type"] if isinstance(node["type"], list) else [node["type"]]
        node["type"] = [*types, "null"]
        if "enum" in node:
            node["enum"] = [*node["enum"], None]
    return node


def render() -> str:
    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Generated by `python -m outlast_api.chart_values`. Do not edit.",
    }
    schema = _for_helm(structural_schema(Values, with_defaults=False))
    return json.dumps(head | schema, indent=2) + "\n"


if __name__ == "__main__":
    print(render(), end="")
