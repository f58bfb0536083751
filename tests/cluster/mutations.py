"""Jobs with a few fields changed, drawn from the CRD's schema so that no field is left out."""

import copy

from outlast_api import crd
from outlast_api.job import KINDS
from tests.operator.jobs import container, job

LOCATIONS = [
    *("s3://a/b", "hf://org/name", "/data", "/a b/é", "file:///data", "local:///data", "/a://b"),
    *("simplecache::s3://a", "memory://a", "data", "./data", "~/data", "file://data", "c:/data"),
    *("s3:/a", "s3:/", "s3:/a://b", " ", "\u3000", "/a\nb", "/a\x7f", "bytes", "none"),
]
TOKENS = [
    *("0", "0.0T", "1", "1.0", "1.5", "1.5K", "0.001K", "0.0015K", "1.000001M", "1.0000001M"),
    *("1.50000000000B", "0.000000000001T", "0.0000000000011T", "10000T", "10001T", "2t", "K"),
    *("1e9", "0" * 63 + "1", "0" * 64 + "1", 0, 1, -1, 10**16, 2 * 10**16, 1.5, 2e12, True),
]
DURATIONS = ["5m", "1h30m", "0s", "0h0.0m", "0.0000001ms", "99999999999h", "5", "5d", "1s" * 33]
SHAPE = {"layers": 2, "hiddenSize": 96, "heads": 6}
BY_NAME = {
    **dict.fromkeys(["uri", "output", "weights", "tokenizer", "tokenCache"], LOCATIONS),
    "tokens": TOKENS,
    "maxInterval": DURATIONS,
    "name": ["en", "zh", "demo", "Not a name"],
    "at": [0.5, 0.8, 0.9, 0.95],
}


def mutants(random, rounds):
    """Each value for each field alone, some of them only, and then a few at a time."""
    for kind in KINDS:
        (version,) = crd.definition(kind)["spec"]["versions"]
        changes = list(_changes(version["schema"]["openAPIV3Schema"]["properties"]["spec"], ()))
        for path, value, is_edge in changes:
            if (is_edge and kind == "PretrainJob") or random.random() < 0.1:
                yield _changed(_base(kind, path, random), path, value)
        for _ in range(rounds):
            picked = random.sample(changes, 2)
            resource = _base(kind, picked[0][0], random)
            for path, value, _ in picked:
                resource = _changed(resource, path, value)
            yield resource


def _base(kind, path, random):
    """A valid job in which `path` is more than a second origin or a second length."""
    origins = {
        "preset": "tiny",
        "shape": SHAPE,
        "weights": "hf://org/name",
        "fromJob": {"kind": kind, "name": "parent"},
        "fromCheckpoint": {"output": "s3://runs/parent", "step": 8},
    }
    lengths = {"tokens": "2M", "steps": 100, "epochs": 1}
    origin, length = (
        next((key for key in keys if key in path), random.choice([*keys]))
        for keys in (origins, lengths)
    )
    sources = [{"name": name, "uri": f"s3://{name}", "weight": 1} for name in ("en", "zh")]
    mix = {} if kind == "DPOJob" else {"sources": copy.deepcopy(sources)}
    template = container(env=[{"name": "A"}], volumeMounts=[{"name": "a", "mountPath": "/a"}])
    template["spec"]["volumes"] = [{"name": "a"}]
    resource = job(
        kind=kind,
        model={"preset": None, origin: origins[origin]},
        data={"sources": sources, "validation": copy.deepcopy(sources)},
        training={
            "steps": None,
            length: lengths[length],
            "phases": [{"fromStep": 2, "skipSteps": 1, **mix}],
            "schedule": {"decayPoints": [{"at": 0.8, "factor": 0.3}, {"at": 0.9, "factor": 0.1}]},
        },
        nodes={"count": 4},
        pods={"head": template, "worker": copy.deepcopy(template)},
    )
    return copy.deepcopy(resource)


def _changes(node, path):
    """A path, a value for it, and whether a rule turns on that very value."""
    if path:
        yield from ((path, value, True) for value in BY_NAME.get(path[-1], ()))
        yield from ((path, value, False) for value in [None, *_values(node)])
    for name, field in node.get("properties", {}).items():
        yield from _changes(field, (*path, name))
    if "items" in node:
        yield from _changes(node["items"], (*path, 0))


def _values(node):
    bounds = [node[key] for key in ("minimum", "maximum") if key in node]
    near = [bound + step for bound in bounds for step in (-1, 0, 1)]
    longest = node.get("maxLength", 8)
    return {
        "integer": [*near, 2, 3, 2**40, 1.5, 2.0, "2", True],
        "number": [*near, 0.5, 1e-9, 1e300, "0.5", True],
        "string": [*node.get("enum", ()), "", "text", "/" * longest, "/" * (longest + 1), 1],
        "boolean": [True, False, "true", 1],
        "array": [[], {}, "text"],
        "object": [{}, {"misspelt": "a"}, {"a": 1}, [], "text"],
    }.get(node.get("type"), [])


def _changed(resource, path, value):
    """The resource as it was if an earlier change has left no place for this one."""
    parent = resource["spec"]
    try:
        for key in path[:-1]:
            parent = parent[key] if isinstance(key, int) else parent.setdefault(key, {})
        if isinstance(parent, list) == isinstance(path[-1], int):
            parent[path[-1]] = copy.deepcopy(value)
    except AttributeError, LookupError, TypeError:
        pass
    return resource
