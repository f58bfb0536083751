"""Checks a dashboard against schemas made from Grafana's own packages."""

import hashlib
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from jsonschema import Draft7Validator

from tests.conftest import unavailable
from tests.observability.dashboards.queries import panels

GRAFANA, GENERATOR = "13.2.3", "2.10.0"
SCRIPT = Path(__file__).with_name("grafana_schemas.cjs")
PANEL_TYPES = ("bargauge", "stat", "table", "timeseries")
# Grafana's type leaves out what a data source adds. Its Prometheus plugin reads these.
PROMETHEUS_ANNOTATION = {
    **{key: {"type": "string"} for key in ("expr", "titleFormat", "textFormat", "tagKeys")},
    "useValueForTime": {"type": "boolean"},
}


def load_schemas():
    recipe = repr((GRAFANA, GENERATOR, PANEL_TYPES, SCRIPT.read_text())).encode()
    cached = Path.home() / f".cache/outlast/grafana/{hashlib.sha256(recipe).hexdigest()[:16]}.json"
    if not cached.exists():
        if not shutil.which("npm"):
            unavailable("needs Node.js and npm, to make Grafana's schema")
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            _generate(Path(folder)).replace(cached)
    schemas = json.loads(cached.read_text())
    schemas["dashboard"]["definitions"]["AnnotationQuery"]["properties"] |= PROMETHEUS_ANNOTATION
    return schemas


def _generate(folder):
    def run(*command):
        return subprocess.check_output(command, cwd=folder, text=True).strip()

    packages = f"@grafana/schema@{GRAFANA}", f"ts-json-schema-generator@{GENERATOR}"
    run(
        "npm",
        "install",
        "--prefix",
        ".",
        "--ignore-scripts",
        "--prefer-offline",
        "--no-audit",
        *packages,
    )
    with tarfile.open(folder / run("npm", "pack", "-s", f"@grafana/data@{GRAFANA}")) as archive:
        archive.extractall(folder)
    (folder / "schemas.json").write_text(run("node", SCRIPT, *PANEL_TYPES))
    return folder / "schemas.json"


def faults(board, schemas):
    """A message for each thing that Grafana would not know."""
    yield from _against(schemas["dashboard"], "Dashboard", board)
    for panel in panels(board):
        if schema := schemas["panels"].get(panel["type"]):
            yield from _against(schema, "Options", panel["options"])
            for settings in _field_settings(panel):
                yield from _field_faults(settings, schema, schemas)
        else:
            yield f"unknown panel type {panel['type']}"


def _field_settings(panel):
    """The panel's defaults, and then those with each override applied."""
    defaults = panel["fieldConfig"]["defaults"]
    yield defaults
    for override in panel["fieldConfig"]["overrides"]:
        settings = {**defaults, "custom": dict(defaults.get("custom", {}))}
        for each in override["properties"]:
            group, _, key = each["id"].rpartition(".")
            (settings[group] if group else settings)[key] = each["value"]
        yield settings


def _field_faults(settings, panel_schema, schemas):
    yield from _against(schemas["dashboard"], "FieldConfig", settings)
    if settings.get("custom"):
        yield from _against(panel_schema, "FieldConfig", settings["custom"])
    unit = settings.get("unit", "none")
    if unit not in schemas["units"] and not unit.startswith("suffix:"):
        yield f"unknown unit {unit}"


def _against(schema, name, value):
    validator = Draft7Validator({**schema, "$ref": f"#/definitions/{name}"})
    for error in validator.iter_errors(value):
        for each in error.context or [error]:
            yield f"{name} {each.json_path}: {each.message}"
