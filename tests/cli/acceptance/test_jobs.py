from pathlib import Path

import pytest

from outlast.acceptance.jobs import default_job, trial_jobs
from outlast_api.jobfile import load_job
from outlast_core.planning.devices import known_gpu
from outlast_core.planning.planner import plan_layout

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("file", "nodes", "batch_size"),
    [(None, 2, 128), ("clusters/eks-efa-job.yaml", 4, 576), ("pretrain-67b.yaml", 32, 2304)],
)
def test_a_job_for_gpus_has_the_real_shape_and_takes_every_node(file, nodes, batch_size):
    real = load_job(EXAMPLES / file) if file else default_job(None, None, ())
    model = real.spec.model.architecture()
    place = {"name": "accept", "prefix": "s3://runs", "deadline_seconds": 1}
    spec = trial_jobs(real, model, nodes=nodes, gpus_per_node=None, **place).job("broken").spec

    assert spec.model.architecture() == model
    assert spec.training.global_batch_size == batch_size
    assert all(uri.startswith("s3://runs/accept/") for _, uri in spec.locations())
    assert plan_layout(spec, model, batch_size, nodes, known_gpu("h100-80gb")).nodes == nodes
