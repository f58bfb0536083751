"""A whole model on one device."""

import torch

from outlast_api.training_spec import Precision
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
