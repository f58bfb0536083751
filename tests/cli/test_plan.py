"""`outlast validate` and `outlast plan`, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from outlast_api.job import KINDS
from outlast_api.jobfile import load_jobs

EXAMPLES = Path(__file__).parents[2] / "examples"
KEYS = "parameters steps nodes dp tp pp microBatchSize recompute memoryGiB stepSeconds mfu"


def outlast(command, size, *options, **environment):
    program = Path(sys.executable).with_name("outlast")
    name = size if "-" in size else f"pretrain-{size}"
    return subprocess.run(
        [program, command, EXAMPLES / f"{name}.yaml", *options],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


def planned(size, *options):
    result = outlast("plan", size, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_67b_is_planned_without_its_data():
    plan = planned("67b", "--set", "spec.nodes.min=61")
    assert set(KEYS.split()) <= set(plan)
    assert (plan["parameters"], plan["steps"], plan["nodes"]) == (67_425_001_472, 105_964, 64)
    assert plan["dp"] * plan["tp"] * plan["pp"] == 512
    smaller = planned("67b", "--gpu", "a100-40gb", "--set", "spec.nodes.min=64")
    assert smaller["memoryGiB"] < 40 < plan["memoryGiB"] < 80
    assert sum(plan["memoryGiBByPart"].values()) == pytest.approx(plan["memoryGiB"], abs=0.05)
    assert sum(plan["stepSecondsByPart"].values()) == pytest.approx(plan["stepSeconds"], rel=1e-3)
    assert plan["days"] == pytest.approx(105_964 * plan["stepSeconds"] / 86_400, rel=1e-3)
    assert plan["gpuHours"] == pytest.approx(plan["days"] * 24 * 512, rel=1e-3)
    assert plan["checkpointBytes"] == pytest.approx(809e9, rel=1e-3)
    assert plan["checkpointBytesPerSecond"] == pytest.approx(2.7e9, rel=1e-2)
    assert [each["count"] for each in plan["byNodeCount"]] == [61, 62, 63, 64]
    assert plan["byNodeCount"][-1]["stepSeconds"] == plan["stepSeconds"]
    times = [each["stepSeconds"] for each in (plan, *plan["alternatives"])]
    assert (len(times), sorted(times)) == (4, times)


def test_the_text_has_reasons_a_warning_and_the_counts_on_which_nothing_fits():
    container = "{name: outlast, resources: {limits: {memory: 100Gi}}}"
    pods = f"spec.pods.worker.spec.containers=[{container}]"
    text = outlast("plan", "7b", "--set", "spec.nodes.count=4", "--set", pods).stdout
    assert "warning: spec.pods.worker gives only 100 GiB" in text
    assert "GPU-hours" in text
    assert len(re.findall(r"% more time: \w+", text)) == 3
    assert re.search(r"nothing fits +1\n", text)


def test_each_node_count_is_planned_or_the_text_says_that_some_are_left_out():
    def on(count):
        return "--set", f"spec.nodes={{count: {count}, min: 1}}"

    assert [each["count"] for each in planned("tiny", *on(64))["byNodeCount"]] == [*range(1, 65)]
    assert "(101 counts, evenly spaced)" in outlast("plan", "tiny", *on(200)).stdout


def test_a_cpu_job_in_epochs_has_a_layout_but_no_steps():
    plan = planned("tiny", "--set", "spec.training={epochs: 2}", "--set", "spec.nodes.count=3")
    assert (plan["steps"], plan["nodes"], plan["dp"], plan["device"]) == (None, 3, 3, "cpu")


def test_a_chain_is_planned_before_any_of_it_has_run():
    result = outlast("plan", "chain-tiny", "--json")
    plans = [json.loads(line) for line in result.stdout.splitlines()]
    assert [plan["kind"] for plan in plans] == ["PretrainJob", "SFTJob", "DPOJob"]
    assert len({plan["parameters"] for plan in plans}) == 1


def test_every_example_is_valid():
    kinds = {link.job.kind for path in EXAMPLES.glob("*.yaml") for link in load_jobs(path)}
    assert kinds == set(KINDS)


@pytest.mark.parametrize(
    ("command", "expected"), [("validate", "PretrainJob tiny is valid"), ("plan", "DP 1, TP 1")]
)
def test_the_commands_load_nothing_heavy(command, expected):
    result = outlast(command, "tiny", PYTHONPROFILEIMPORTTIME="1")
    assert (result.returncode, expected in result.stdout) == (0, True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "ray", "s3fs", "pyarrow"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("validate 7b --set spec.nodes.cuont=2", "spec.nodes.cuont: unknown field"),
        ("validate 7b --set spec.parallelism.tp=3", "spec.parallelism.tp: 3 does not divide"),
        ("validate absent", "cannot read the job file"),
        ("plan 67b --set spec.nodes.count=1 --set spec.nodes.min=1", "would fit on 2 nodes"),
        ("plan 7b --gpu v100", "expected one of a100-40gb"),
        ("plan tiny --gpu h200", "spec.nodes.gpusPerNode"),
    ],
)
def test_bad_input_exits_2_with_one_message(arguments, message):
    result = outlast(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
