"""Time lost to a killed and to a silent node on the test cluster, with default settings.

    tests/cluster/run.sh -s benchmarks/recovery_cluster.py

It is a pytest module so that it can use the cluster tests' fixtures. Time lost runs from the fault
until a step is finished that is higher than any before it, less one normal step.
"""

import json
import random
import time
from statistics import median

import pytest

from benchmarks.recovery_trial import NODES, SIZES, usual_step
from tests.cluster.conftest import bucket, chart, namespace, s3_host  # noqa: F401
from tests.cluster.kubectl import cluster, node_number, signal_pod
from tests.cluster.training import ONE_WORKER_A_NODE, history, scrape, text_job, wait_for_steps
from tests.conftest import s3, s3_server, shared  # noqa: F401
from tests.waiting import wait_until

ROUNDS = 3
REPEATED = "outlast_repeated_steps_total"
PHASES = "form", "load", "first_step"


def kill(pod):
    """The machine stays up, so its peers see their connections reset."""
    signal_pod(pod, "KILL")


def silence(pod):
    """To its peers this is also what a loss of power looks like."""
    cluster("partition", node_number(pod))


@pytest.fixture(scope="module")
def results():
    rounds = []
    yield rounds
    for fault in rounds[0] if rounds else []:
        print(f"\n{fault}: median (least to most) of {len(rounds)}")
        for name in rounds[0][fault]:
            values = [each[fault][name] for each in rounds]
            print(f"  {name:<10} {median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")


def measure(submitted, output, fault, node):
    wait_for_steps(submitted, nodes=NODES)
    (pod,) = (pod for pod in submitted.pods("worker") if node_number(pod) == node)
    before = scrape(submitted)
    time.sleep(random.random())
    # The time that the command needs to start counts as lost too.
    fault_time = time.time()
    fault(pod)
    # Looking would take the cores from the recovery.
    time.sleep(5)

    def recovered():
        after, steps = scrape(submitted), history(output)
        earlier = [step for step in steps if step["attempt"] == before["outlast_attempt"]]
        repeated = int(after[REPEATED] - before[REPEATED])
        # The history holds each step as it was last taken.
        new = [step for step in steps if step["step"] > earlier[-1]["step"] + repeated]
        return len(new) > 1 and (after, earlier, new[0], repeated)

    after, earlier, first_new, repeated = wait_until(recovered, "a step higher than any before")
    assert after["outlast_attempt"] == before["outlast_attempt"] + 1, "a second fault came between"
    return {
        "lost": first_new["time"] - fault_time - usual_step(earlier),
        "detect": after["outlast_attempt_start_time_seconds"] - fault_time,
        **{phase: after[f"outlast_attempt_phase_seconds/{phase}"] for phase in PHASES},
        "repeated": repeated,
        "step": usual_step(earlier),
    }


@pytest.mark.parametrize("number", range(ROUNDS))
def test_time_lost(namespace, bucket, results, number):  # noqa: F811
    size = SIZES["small"]
    resource = text_job(
        bucket,
        "recovery",
        10**6,
        model={"preset": size.preset, "shape": None},
        data={"sequenceLength": size.length, "validation": None},
        training={"globalBatchSize": size.rows},
        nodes={"count": NODES},
        pods=ONE_WORKER_A_NODE,
    )
    submitted, output = namespace.submit(resource), resource["spec"]["output"]
    figures = {"killed": measure(submitted, output, kill, node=2)}
    try:
        figures["silent"] = measure(submitted, output, silence, node=3)
    finally:
        cluster("heal", 3)
    print(json.dumps(figures))
    results.append(figures)
