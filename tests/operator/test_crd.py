"""tests/cluster/test_apply.py tries the definition on a real API server."""

import json
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from outlast_api import chart_values, crd
from outlast_api.job import KINDS
from outlast_api.pod_spec import PodsSpec

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/outlast"


@pytest.fixture(params=KINDS)
def version(request):
    (served,) = crd.definition(request.param)["spec"]["versions"]
    return served


@pytest.fixture
def schema(version):
    return version["schema"]["openAPIV3Schema"]


def fields(node, path=""):
    inner = node.get("items") or node.get("additionalProperties") or node
    for name, field in inner.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


@pytest.mark.parametrize("kind", KINDS)
def test_the_generated_file_is_current_and_in_the_chart(kind):
    for folder in ROOT / "crds", CHART / "definitions":
        assert (folder / crd.file_name(kind)).read_text() == crd.render(kind), "run make generate"


def test_the_charts_schema_is_current():
    assert (CHART / "values.schema.json").read_text() == chart_values.render(), "run make generate"


def test_the_charts_schema_and_its_defaults_have_the_same_values():
    defaults = YAML(typ="safe").load(CHART / "values.yaml")
    described = json.loads(chart_values.render())["properties"]
    assert described.keys() - {"global"} == defaults.keys()
    for section in "image", "operator":
        assert described[section]["properties"].keys() == defaults[section].keys()


def test_every_field_has_a_type_and_a_description(schema):
    for path, field in fields(schema):
        assert field.keys() & {"type", "x-kubernetes-int-or-string"}, path
        assert not field.keys() & {"$ref", "anyOf", "allOf", "const", "ge", "gt", "le", "lt"}, path
        assert field.get("description") or path in (".apiVersion", ".kind", ".metadata"), path


def test_only_pod_templates_take_unknown_fields(schema):
    spec = fields(schema["properties"]["spec"])
    keeps = "x-kubernetes-preserve-unknown-fields"
    lenient = [path for path, field in spec if keeps in field.get("items", field)]
    lists = "", ".containers", ".containers.env", ".containers.volumeMounts", ".volumes"
    assert lenient == [f".pods.{role}.spec{each}" for role in ("head", "worker") for each in lists]


def test_kubectl_get_says_what_a_job_is_doing(version):
    columns = version["additionalPrinterColumns"]
    shown = {column["jsonPath"]: column["priority"] for column in columns}
    for field in "phase", "reason", "nodes", "layout", "step", "loss", "timeLeft":
        assert shown[f".status.{field}"] == 0
    assert shown[".status.transport"] == 1


def test_columns_and_scaling_name_fields_that_exist(version, schema):
    paths = {column["jsonPath"] for column in version["additionalPrinterColumns"]}
    paths |= set(version["subresources"]["scale"].values())
    assert paths - dict(fields(schema)).keys() == {".metadata.creationTimestamp"}


def test_the_chart_has_the_projects_version_and_valid_defaults():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yaml = YAML(typ="safe")
    assert yaml.load(CHART / "Chart.yaml")["appVersion"] == project["version"]
    assert PodsSpec.model_validate(yaml.load(CHART / "values.yaml")["pods"]).worker.spec


# The fields with a default that 0.1.0 knew. This list must never grow.
OLD_DEFAULTS = """
    annotations beta1 beta2 checkpoint count decayPoints epsilon finalFactor gpusPerNode
    gradientClip head initStd keep labels maskBetweenDocuments maxInterval metadata min
    nodes normEpsilon optimizer parallelism pods precision ropeBase schedule seed
    sequenceLength spec textField type validation weightDecay worker
"""


def test_no_default_adds_a_field_that_the_operator_being_upgraded_would_refuse():
    (version,) = crd.definition("PretrainJob")["spec"]["versions"]
    nodes = fields(version["schema"]["openAPIV3Schema"])
    defaults = {path.rpartition(".")[2]: node.get("default") for path, node in nodes}
    named = {name for name, default in defaults.items() if default is not None}
    named |= {key for default in defaults.values() if isinstance(default, dict) for key in default}
    assert named <= set(OLD_DEFAULTS.split())
