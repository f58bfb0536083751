"""Job resources for the operator's tests and the cluster's."""

from outlast_operator.merging import merge


def job(name="demo", kind="PretrainJob", **spec):
    """A valid job, with `spec` merged over it. A field set to None is left out."""
    valid = {
        "model": {"preset": "tiny"},
        "data": {"sequenceLength": 64, "sources": [{"uri": "s3://corpus/train"}]},
        "training": {"steps": 100, "globalBatchSize": 6, "precision": "fp32"},
        "nodes": {"count": 1, "min": 1},
        "output": "s3://runs/demo",
    }
    return {
        "apiVersion": "training.outlast.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": _without_none(merge(valid, spec)),
    }


def container(**fields):
    """A pod template that changes the container that trains."""
    return {"spec": {"containers": [{"name": "outlast", **fields}]}}


def _without_none(value):
    if not isinstance(value, dict):
        return value
    return {key: _without_none(item) for key, item in value.items() if item is not None}
