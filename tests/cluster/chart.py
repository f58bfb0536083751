"""The chart as helm renders it, and the installed one with other values."""

import json

from ruamel.yaml import YAML

from outlast_operator.settings import SETTINGS_VARIABLE, OperatorSettings
from tests.cluster.kubectl import ROOT, run

CHART = ROOT / "helm/outlast"


def helm(verb, *arguments, stdin=None):
    return run("helm", verb, "outlast", *arguments, "-n", "outlast", stdin=stdin)


def operator_pod(*options):
    """The template in the operator's Deployment."""
    shown = "-s", "templates/operator.yaml", "--set", "image.registry=localhost/dev"
    return YAML(typ="safe").load(helm("template", CHART, *shown, *options))["spec"]["template"]


def settings(pod):
    (container,) = pod["spec"]["containers"]
    (value,) = (each["value"] for each in container["env"] if each["name"] == SETTINGS_VARIABLE)
    return OperatorSettings.model_validate_json(value.replace("$$", "$"))


def upgrade(values):
    helm("upgrade", CHART, "--reuse-values", "--wait", "-f", "-", stdin=json.dumps(values))
