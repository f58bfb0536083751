"""`outlast plan --dry-run`."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from outlast import extras
from outlast.dry_run import dry_run_table
from outlast.main import app
from outlast_api.errors import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"


def dry_run(name, *options):
    arguments = ["plan", str(EXAMPLES / f"{name}.yaml"), "--dry-run", *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_each_stage_is_given_beside_the_planners_figure():
    changes = "nodes={count: 1, gpusPerNode: 4}", "parallelism={pp: 2, interleave: 1}"
    plan = json.loads(dry_run("pretrain-tiny", "--json", *(f"--set=spec.{c}" for c in changes)))
    stages = plan["dryRun"]["stages"]
    assert [stage["layers"] for stage in stages] == plan["stageLayers"]
    planned = max(stage["plannedGiB"] for stage in stages)
    assert planned == pytest.approx(plan["memoryGiB"], abs=0.01)
    assert all(stage["memoryGiB"] > stage["allowanceGiB"] for stage in stages)
    assert "pin a leaner layout" not in dry_run_table(plan["dryRun"])
    assert "pin a leaner layout" in dry_run_table(plan["dryRun"] | {"usableGiB": 1})


def test_a_cpu_job_has_a_dry_run_too_even_from_a_process_that_has_trained():
    torch.ones((), requires_grad=True).exp().backward()
    assert "only enough micro-batches to reach the peak" in dry_run("pretrain-tiny")


def test_it_needs_the_train_extra(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: name != "torch")
    with pytest.raises(InputError, match=r"needs torch\. Install Outlast again with its `train`"):
        dry_run("pretrain-tiny")
