"""Generates the CustomResourceDefinitions. `python -m outlast_api.crd` rewrites crds/*.yaml."""

import io
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from ruamel.yaml import YAML

from outlast_api.crd_field_rules import PHASE_URI, field_rules
from outlast_api.crd_rules import RULES
from outlast_api.job import GROUP, KINDS, VERSION, Job, spec_type
from outlast_api.pod_spec import CONTAINER, PodTemplate
from outlast_api.schema import Record
from outlast_api.status import JobStatus

Schema = dict[str, Any]

_RULES = "x-kubernetes-validations"

# The API server adds a default to every stored job at once. Helm changes the CRDs before it
# replaces the operator, and the old one would fail each job for a field that it does not know.
_LATER_FIELDS = {"phases", "spares", "recovery", "onLossSpike", "suspend", "retry", "skipSteps"}

# Name, type, path, and whether only `-o wide` shows it.
_COLUMNS = [
    ("Phase", "string", ".status.phase", False),
    ("Reason", "string", ".status.reason", False),
    ("Nodes", "integer", ".status.nodes", False),
    ("Wanted", "integer", ".spec.nodes.count", False),
    ("Layout", "string", ".status.layout", False),
    ("Step", "integer", ".status.step", False),
    ("Steps", "integer", ".status.steps", False),
    ("Loss", "number", ".status.loss", False),
    ("Left", "string", ".status.timeLeft", False),
    ("Age", "date", ".metadata.creationTimestamp", False),
    ("Transport", "string", ".status.transport", True),
    ("Checkpoint", "integer", ".status.checkpointStep", True),
    ("Message", "string", ".status.message", True),
]
_DPO_COLUMNS = [
    ("Accuracy", "number", ".status.rewardAccuracy", True),
    ("Margin", "number", ".status.rewardMargin", True),
]


def plural(kind: str) -> str:
    return f"{kind.lower()}s"


def file_name(kind: str) -> str:
    return f"{plural(kind)}.yaml"


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        model, node = schema["cls"], super().model_schema(schema)
        for field, rules in field_rules(model).items():
            node["properties"][field][_RULES] = rules
        if model is PodTemplate:
            node["properties"]["spec"]["properties"] = _merged_lists()
        return node | ({_RULES: RULES[model]} if model in RULES else {})


def _merged_lists() -> Schema:
    """What PodTemplate's validator asks of the lists that merge item by item."""

    def named(description: str, name: str, **lists: Schema) -> Schema:
        item = {
            "type": "object",
            "required": ["name"],
            "properties": {"name": {"type": "string", "description": name}, **lists},
            "additionalProperties": True,
        }
        return {"type": "array", "description": description, "items": item}

    return {
        "containers": named(
            "Containers as in a pod, merged by name.",
            f"The container that trains is named `{CONTAINER}`.",
            env=named("Variables as in a pod, merged by name.", "The variable's name."),
            volumeMounts=named("Mounts as in a pod, merged by path.", "The volume to mount."),
        ),
        "volumes": named("Volumes as in a pod, merged by name.", "The volume's name."),
    }


def structural_schema(model: type[Record], with_defaults: bool) -> Schema:
    """The model's JSON Schema in the subset that Kubernetes takes: no $ref, null or union."""
    root = model.model_json_schema(schema_generator=_WithRules)
    definitions = root.pop("$defs")

    def convert(given: Schema, name: str = "") -> Schema:
        node = _inline(given, definitions)
        node.pop("title", None)
        default = node.pop("default", None)
        if default is not None and with_defaults and name not in _LATER_FIELDS:
            node["default"] = _known_part(default)
        if "description" in node:
            node["description"] = " ".join(node["description"].split())
        if "const" in node:
            node["enum"] = [node.pop("const")]
        for bound in "Minimum", "Maximum":
            if f"exclusive{bound}" in node:
                node |= {bound.lower(): node[f"exclusive{bound}"], f"exclusive{bound}": True}
        if node.get("additionalProperties") is True:
            node["x-kubernetes-preserve-unknown-fields"] = node.pop("additionalProperties")
        for key in node.keys() & {"items", "additionalProperties"}:
            node[key] = convert(node[key])
        if name == "phases":
            source = node["items"]["properties"]["sources"]["items"]
            source["properties"]["uri"] |= PHASE_URI
        if "properties" in node:
            node["properties"] = {
                key: convert(part, key) for key, part in node["properties"].items()
            }
        return node

    return convert(root)


def _known_part(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    given = (key for key in value if value[key] is not None and key not in _LATER_FIELDS)
    return {key: _known_part(value[key]) for key in given}


def _inline(given: Schema, definitions: dict[str, Schema]) -> Schema:
    """Resolves one node's reference or union. What the node itself says has the last word."""
    node = dict(given)
    if "$ref" in node:
        return _inline(definitions[node.pop("$ref").rpartition("/")[2]] | node, definitions)
    if "anyOf" not in node:
        return node
    choices = [choice for choice in node.pop("anyOf") if choice != {"type": "null"}]
    if choices == [{"type": "integer"}, {"type": "string"}]:
        return node | {"x-kubernetes-int-or-string": True}
    (choice,) = choices
    return _inline(choice | node, definitions)


def definition(kind: str) -> Schema:
    job, columns = KINDS[kind], _COLUMNS
    if kind == "DPOJob":
        columns = [*columns[:-1], *_DPO_COLUMNS, columns[-1]]
    schema = {
        "description": job.__doc__,
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": structural_schema(spec_type(job), with_defaults=True),
            "status": structural_schema(JobStatus, with_defaults=False),
        },
        _RULES: RULES[Job],
    }
    scale = {
        "specReplicasPath": ".spec.nodes.count",
        "statusReplicasPath": ".status.workerPods",
        "labelSelectorPath": ".status.selector",
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": [
            {"name": name, "type": type_, "jsonPath": path, "priority": int(wide)}
            for name, type_, path, wide in columns
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {
        "kind": kind,
        "plural": plural(kind),
        "singular": kind.lower(),
        "categories": ["outlast"],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural(kind)}.{GROUP}",
            # Removing the definition would delete every job.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def render(kind: str) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 100_000  # folding would leave spaces at the ends of lines
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(definition(kind), text)
    return f"# Generated by `python -m outlast_api.crd`. Do not edit.\n{text.getvalue()}"


if __name__ == "__main__":
    for each in KINDS:
        (Path(__file__).parents[1] / file_name(each)).write_text(render(each))
