"""A small job on real text, and its comparison with an unbroken run."""

import json
import os
from itertools import groupby

from outlast_api.launch import METRICS_PORT
from outlast_core import storage
from outlast_core.output.history import segments
from outlast_operator.merging import merge
from tests.cluster.kubectl import run
from tests.jobs import assert_same_result, write_job
from tests.operator.jobs import container, job
from tests.scraping import by_name, fetch

COMPARED_STEPS = 20
LEARNING_STEPS = 250
# The nodes share this machine's cores, and with no limit each worker starts a thread for every one.
PODS = {"credentialsSecret": "s3", "worker": container(resources={"limits": {"cpu": "1"}})}
# As a GPU job has by default. Otherwise a lost worker is replaced on a node that is left.
_APART = {
    "topologyKey": "kubernetes.io/hostname",
    "labelSelector": {"matchLabels": {"training.outlast.dev/role": "worker"}},
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ONE_WORKER_A_NODE = {"worker": {"spec": {"affinity": {"podAntiAffinity": {_REQUIRED: [_APART]}}}}}
_ELSEWHERE = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["node1"]}
_TERMS = {"nodeSelectorTerms": [{"matchExpressions": [_ELSEWHERE]}]}
OFF_THE_SAFE_NODE = {"spec": {"affinity": {"nodeAffinity": {_REQUIRED: _TERMS}}}}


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
        "pods": PODS,
    }
    return job(name, **merge(spec, changes))


def history(output):
    return list(map(json.loads, run("outlast", "history", output, "--json").splitlines()))


def scrape(submitted):
    """The head's metrics, by name, or by name and label value."""
    (head,) = submitted.pods("head")
    return by_name(fetch(f"http://{head['status']['podIP']}:{METRICS_PORT}/metrics"))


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
    changes = "--set", "spec.nodes={count: 1}", "--set", f"spec.output={folder}/unbroken"
    # On one core, as the pods are: threads that wait for each other crawl on a busy machine.
    core = min(os.sched_getaffinity(0))
    run("taskset", "-c", core, "outlast", "run", write_job(folder, resource), *changes)
    unbroken = history(folder / "unbroken")
    assert {(step["attempt"], step["dp"] * step["tp"] * step["pp"]) for step in unbroken} == {
        (1, 1)
    }

    assert len(steps) == resource["spec"]["training"]["steps"]
    assert [step["sampleDigest"] for step in steps] == [step["sampleDigest"] for step in unbroken]
    for _, attempt in groupby(steps, lambda step: step["attempt"]):
        first = list(attempt)[:COMPARED_STEPS]
        assert_same_result(first, unbroken[first[0]["step"] - 1 : first[-1]["step"]])
    assert steps[-1]["loss"] < steps[0]["loss"] - 1
    return steps


def endless_job(bucket, name, pods=None, **nodes):
    """It cannot end before the test has done with it, however fast the machine is."""
    pods = merge(ONE_WORKER_A_NODE, pods or {})
    # Slow steps, since rounding outgrows the comparison's tolerance after a thousand or so.
    sizes = {"data": {"validation": None}, "training": {"globalBatchSize": 24}}
    return text_job(bucket, name, 10**6, nodes=nodes, pods=pods, **sizes)


def stop_and_compare(submitted, resource, folder):
    submitted.wait_for("a loss that has fallen", lambda status: status["step"] >= LEARNING_STEPS)
    submitted.kubectl("delete")
    submitted.wait_until_pods_are_gone()
    steps = len(history(resource["spec"]["output"]))
    return assert_same_as_unbroken(
        merge(resource, {"spec": {"training": {"steps": steps}}}), folder
    )


def steps_ever_taken(resource):
    """With those that a later attempt took again."""
    output = resource["spec"]["output"]
    return sum(len(storage.read(each.uri(output)).splitlines()) for each in segments(output))


def assert_no_step_repeated(submitted, resource, folder):
    """Ends the job. Returns its history."""
    steps = stop_and_compare(submitted, resource, folder)
    assert steps_ever_taken(resource) == len(steps)
    return steps
