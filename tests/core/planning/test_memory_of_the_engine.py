import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outlast_core.planning.devices import cpu_device, known_gpu
from outlast_core.planning.memory import kept_bytes
from outlast_core.planning.workload import Workload
from outlast_train.model.context import Context
from outlast_train.model.decoder import DTYPES, Layer
from outlast_train.parallel.recompute import apply_recompute
from tests.api.jobs import spec_with


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        # An input that is not known yet was made earlier, and a view of it costs nothing.
        for tensors, counts in (args, False), (result, True):
            for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
                storage = tensor.untyped_storage()
                self._sizes.setdefault(StorageWeakRef(storage), storage.nbytes() * counts)
        return result

    @property
    def alive(self):
        return sum(size for storage, size in self._sizes.items() if not storage.expired())


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_real_layer_keeps_what_the_planner_counts(precision, recompute):
    model, dtype, length = spec_with().model.architecture(256), DTYPES[precision], 256
    layer = Layer(model).to(dtype)
    apply_recompute(layer, recompute)
    hidden = torch.zeros(length, model.hidden_size, dtype=dtype, requires_grad=True)
    context = Context(model, torch.zeros(1, length), None, dtype)
    layer(hidden, context)  # fills the context's tables, which all layers share
    # The output stands for the input, which is as large and which the layer before made.
    with Allocations() as allocations:
        output = layer(hidden, context)
    assert output.requires_grad

    def counted(device):
        work = Workload(model, length, 1, precision, device, 1)
        return length * kept_bytes(work, 1, recompute) / allocations.alive

    # In bf16, what a CPU keeps depends on its instructions; in fp32 the two counts are equal.
    assert counted(cpu_device(2**30)) >= 0.98
    assert counted(cpu_device(2**30) if precision == "fp32" else known_gpu("h200")) <= 1.02
