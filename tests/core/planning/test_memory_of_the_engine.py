import pytest
import torch

from outlast_core.planning.devices import cpu_device
from outlast_core.planning.memory import kept_bytes
from outlast_core.planning.workload import Workload
from outlast_train.model.attention import Context
from outlast_train.model.decoder import DTYPES, Layer
from tests.api.jobs import spec_with


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_real_layer_keeps_about_what_the_planner_counts(precision):
    model, dtype, length = spec_with().model.architecture(256), DTYPES[precision], 256
    layer = Layer(model).to(dtype)
    kept = {}

    def record(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hidden = torch.zeros(length, model.hidden_size, dtype=dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        layer(hidden, Context(model, torch.zeros(1, length), None, dtype))
    for weight in layer.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)

    work = Workload(model, length, 1, precision, cpu_device(2**30), 1)
    # Counting too much costs a little speed; counting too little ends a job.
    assert 0.95 <= length * kept_bytes(work, 1, "none") / sum(kept.values()) <= 1.5
