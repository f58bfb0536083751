"""A small job on real text, and its comparison with an unbroken run."""

import json
from itertools import groupby

import pytest

from outlast_operator.merging import merge
from tests.cluster.kubectl import run
from tests.operator.jobs import job

COMPARED_STEPS = 20


def text_job(bucket, name, steps, **changes):
    spec = {
        "model": {"preset": None, "shape": {"layers": 2, "hiddenSize": 64, "heads": 4}},
        "data": {
            "sources": [{"uri": f"{bucket}/data/train"}],
            "validation": [{"uri": f"{bucket}/data/valid"}],
        },
        # Always at its peak, and gentle, so that rounding does not grow over the whole run.
        "training": {
            "steps": steps,
            "learningRate": 1e-4,
            "schedule": {"type": "constant", "warmupSteps": 0},
        },
        "output": f"{bucket}/runs/{name}",
        "pods": {"credentialsSecret": "s3"},
    }
    return job(name, **merge(spec, changes))


def history(output):
    return list(map(json.loads, run("outlast", "history", output, "--json").splitlines()))


def wait_for_steps(submitted, nodes):
    """Until the job has taken enough steps on this many nodes to be compared."""

    def trains(status):
        return (status["reason"], status["nodes"]) == ("Training", nodes)

    start = submitted.wait_for(f"training on {nodes} nodes", trains)["step"]
    return submitted.wait_for("more steps", lambda status: status["step"] > start + COMPARED_STEPS)


def node_counts(steps):
    return [nodes for nodes, _ in groupby(step["nodes"] for step in steps)]


def assert_same_as_unbroken(resource, folder):
    """Returns the job's history."""
    steps = history(resource["spec"]["output"])
    file = folder / "unbroken.json"
    file.write_text(json.dumps(resource))
    changes = "--set", "spec.nodes={count: 1}", "--set", f"spec.output={folder}/unbroken"
    run("outlast", "run", file, *changes)
    unbroken = history(folder / "unbroken")
    assert {(step["attempt"], step["dp"] * step["tp"] * step["pp"]) for step in unbroken} == {
        (1, 1)
    }

    for key in "step", "sampleDigest", "learningRate":
        assert [step[key] for step in steps] == [step[key] for step in unbroken], key
    assert len(steps) == resource["spec"]["training"]["steps"]
    for _, attempt in groupby(steps, lambda step: step["attempt"]):
        for step in list(attempt)[:COMPARED_STEPS]:
            for key in "loss", "gradNorm":
                expected = unbroken[step["step"] - 1][key]
                assert step[key] == pytest.approx(expected, rel=1e-4), (key, step)
    assert steps[-1]["loss"] < steps[0]["loss"] - 1
    return steps
