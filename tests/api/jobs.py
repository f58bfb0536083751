"""Small valid jobs for tests to vary."""

import json

from outlast_api.overrides import apply_override
from outlast_api.validation import parse_job

MINIMAL = {
    "apiVersion": "training.outlast.dev/v1alpha1",
    "kind": "PretrainJob",
    "metadata": {"name": "test"},
    "spec": {
        "model": {"preset": "tiny"},
        "data": {"sources": [{"uri": "corpus"}]},
        "training": {"steps": 10},
        "output": "out",
    },
}


def resource_with(*changes, kind="PretrainJob", **sections):
    """The minimal job with whole `sections` replaced, then `changes` such as `nodes.count=2`."""
    resource = json.loads(json.dumps(MINIMAL | {"kind": kind, "spec": MINIMAL["spec"] | sections}))
    for change in changes:
        resource = apply_override(resource, f"spec.{change}")
    return resource


def spec_with(*changes, **options):
    return parse_job(resource_with(*changes, **options)).spec
