import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outlast_core.data.samples import Conversation
from outlast_core.planning.devices import cpu_device, known_gpu
from outlast_core.planning.token_memory import head_bytes, kept_bytes, shared_prompt_bytes
from outlast_core.planning.workload import Workload
from outlast_train.engine.packing import documents_of, pack
from outlast_train.model.context import Context
from outlast_train.model.decoder import DTYPES, Layer
from outlast_train.model.vocabulary import Head
from outlast_train.objectives.dpo import dpo_loss
from outlast_train.parallel.recompute import apply_recompute
from tests.api.jobs import spec_with


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._sizes, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        # An input that is not known yet was made earlier, and a view of it costs nothing.
        for tensors, counts in (args, False), (result, True):
            for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
                if tensor.is_mkldnn:  # a kernel's own packed copy, which shows no storage
                    continue
                storage = tensor.untyped_storage()
                self._sizes.setdefault(StorageWeakRef(storage), storage.nbytes() * counts)
        self.peak = max(self.peak, self.alive)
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


def row_of_pairs(count, prompt, reply):
    is_target = np.arange(prompt + reply) >= prompt
    pair = tuple(Conversation(is_target * token, is_target) for token in (1, 2))
    return pack([documents_of(pair)] * count, 1, torch.device("cpu"), torch.zeros(count).double())


def pairs_workload(model, precision):
    return Workload(model, 256, 1, precision, cpu_device(2**30), 1, True, conversations=2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("prompt", "reply"), [(1, 64), (120, 4)])
def test_a_layer_keeps_a_shared_prompt_as_the_planner_counts(precision, prompt, reply):
    model, dtype = spec_with().model.architecture(256), DTYPES[precision]
    batch, layer = row_of_pairs(2, prompt, reply), Layer(model).to(dtype)
    tokens, work = batch.tokens.numel(), pairs_workload(model, precision)
    hidden = torch.zeros(tokens, model.hidden_size, dtype=dtype, requires_grad=True)
    context = Context(model, batch.tokens, batch.documents, dtype)
    layer(hidden, context)
    with Allocations() as allocations:
        output = layer(hidden, context)
    assert output.requires_grad
    shared = 2 * (prompt - 1) * shared_prompt_bytes(work, 1)
    counted = (tokens * kept_bytes(work, 1, "none") + shared) / allocations.alive
    assert counted >= 0.98
    assert precision == "bf16" or counted <= 1.02


def test_the_loss_of_pairs_holds_the_logits_that_the_planner_counts():
    model, batch = spec_with().model.architecture(1024), row_of_pairs(8, 1, 255)
    tokens, head = batch.tokens.numel(), Head(model)
    hidden = torch.zeros(tokens, model.hidden_size, requires_grad=True)
    with Allocations() as allocations:
        dpo_loss(head, hidden, batch, beta=0.1).backward()
    counted = head_bytes(pairs_workload(model, "fp32"), 1, tokens) / allocations.peak
    assert 0.98 <= counted <= 1.3
