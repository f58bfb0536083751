from hypothesis import given
from hypothesis import strategies as st

from outlast_core.planning.devices import cpu_device
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import USABLE_SHARE
from outlast_core.planning.planner import NothingFitsError, Plan
from outlast_core.policy.layouts import Layouts

DEVICE = cpu_device(200_000)
LAYOUT = Layout(dp=1, tp=1, stage_layers=(1,), micro_batch_size=1)
NEEDS = st.lists(st.integers(10, 1000).map(lambda size: 100 * size), min_size=1, max_size=6)


@given(st.lists(NEEDS, min_size=2, max_size=4))
def test_memory_is_given_up_only_in_the_leanest_layout_whatever_ran_out_on_other_nodes(needs):
    def fastest(nodes, device):
        fitting = [need for need in needs[nodes - 1] if need <= USABLE_SHARE * device.memory_bytes]
        if not fitting:
            raise NothingFitsError("nothing fits")
        return Plan(layout=LAYOUT, nodes=nodes, memory_bytes=max(fitting), step_seconds=1, mfu=1)

    layouts = Layouts(fastest)
    for nodes in range(len(needs), 0, -1):
        while layouts.ran_out(plan := layouts.plan(nodes, DEVICE), DEVICE):
            pass
        assert plan.memory_bytes == min(needs[nodes - 1])
