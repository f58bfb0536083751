"""A whole model on one device."""

import torch

from outlast_api.errors import InputError
from outlast_api.training_spec import Precision
from outlast_core.machine import free_memory_bytes
from outlast_core.weights.pinning import Pinned
from outlast_train.model.decoder import DTYPES, Decoder, parameter_shapes
from outlast_train.state.imported import import_weights
from outlast_train.state.load import Wanted


def load_decoder(pinned: Pinned, precision: Precision = "fp32", device: str = "cpu") -> Decoder:
    dtype = DTYPES[precision]
    wanted = {
        name: Wanted(torch.empty(shape, dtype=dtype, device=device), (0,) * len(shape), shape)
        for name, shape in parameter_shapes(pinned.model).items()
    }
    import_weights(pinned.source, pinned.model, wanted)
    with torch.device("meta"):
        decoder = Decoder(pinned.model, dtype)
    state = {name: wanted[decoder.stored_name(name)].tensor for name in decoder.state_dict()}
    decoder.load_state_dict(state, assign=True)
    return decoder


def load_on_best_device(pinned: Pinned, precision: Precision | None) -> Decoder:
    """On a GPU if there is one, and there by default in bf16."""
    gpu = torch.cuda.is_available()
    precision = precision or ("bf16" if gpu else "fp32")
    needed = pinned.model.parameters * DTYPES[precision].itemsize
    free = torch.cuda.mem_get_info()[0] if gpu else free_memory_bytes()
    if needed > free:
        raise InputError(
            f"the model takes {needed / 2**30:,.1f} GiB in {precision}, and "
            f"{'the GPU' if gpu else 'this machine'} has {free / 2**30:,.1f} GiB free"
        )
    return load_decoder(pinned, precision, "cuda" if gpu else "cpu")
