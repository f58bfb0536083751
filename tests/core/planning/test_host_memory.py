import pytest

from outlast_api.pod_spec import PodTemplate
from outlast_core.planning.devices import detected_gpu
from outlast_core.planning.host_memory import pod_memory, share_bytes, wanted_host_bytes
from outlast_core.planning.layout import Layout
from outlast_core.planning.planner import NothingFitsError, plan_layout
from outlast_core.planning.workload import workload_of
from tests.api.jobs import spec_with

GIB = 2**30
SPEC = spec_with("model.preset=deepseek-llm-7b", "nodes.gpusPerNode=8")
MODEL = SPEC.model.architecture()
STATE = 12 * MODEL.parameters


def h100(node_bytes):
    return detected_gpu("NVIDIA H100 80GB HBM3", 80 * GIB, node_bytes // 8)


@pytest.mark.parametrize(("nodes", "shares"), [(1, 3), (4, 5)])
def test_a_node_wants_five_shares_or_three_with_no_partner(nodes, shares):
    work = workload_of(SPEC, MODEL, 64, h100(GIB))
    layout = Layout(dp=4 * nodes, tp=2, stage_layers=(30,), micro_batch_size=1)
    assert share_bytes(work, layout) == pytest.approx(STATE / nodes)
    assert wanted_host_bytes(work, layout) == pytest.approx(shares * STATE / nodes + 32 * GIB)


def test_nodes_without_room_for_two_snapshots_are_too_few():
    device = h100(64 * GIB)
    with pytest.raises(NothingFitsError, match=r"snapshots need .* has 64.0 GiB.* on 3 nodes$"):
        plan_layout(SPEC, MODEL, 64, 2, device)
    plan = plan_layout(SPEC, MODEL, 64, 3, device)
    assert 2 * share_bytes(plan.work, plan.layout) <= 64 * GIB


@pytest.mark.parametrize(
    ("resources", "size_limit", "expected"),
    [
        ({}, None, (None, None)),
        ({"requests": {"memory": "256Gi"}}, None, (256 * GIB, None)),
        ({"limits": {"memory": "1.5T"}}, None, (15 * 10**11, 15 * 10**11)),
        ({"requests": {"memory": 1000}, "limits": {"memory": "2e9"}}, "1Gi", (1000, GIB)),
        ({"requests": {"memory": ".5Ti"}, "limits": {"memory": "2E12"}}, None, (2**39, 2 * 10**12)),
        ({"requests": {"memory": "1e999999"}, "limits": {"memory": "-1"}}, "NaN", (None, None)),
        ({"limits": {"memory": "plenty"}, "requests": []}, "3GB", (None, None)),
    ],
)
def test_a_templates_memory_is_read_as_kubernetes_would(resources, size_limit, expected):
    sidecar = {"name": "sidecar", "resources": {"limits": {"memory": "1Mi"}}}
    spec = {
        "containers": [sidecar, {"name": "outlast", "resources": resources}],
        "volumes": [{"name": "outlast-shm", "emptyDir": {"sizeLimit": size_limit}}],
    }
    assert pod_memory(PodTemplate(spec=spec)) == expected
