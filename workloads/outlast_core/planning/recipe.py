"""DeepSeek LLM's settings for fine-tuning (arXiv 2401.02954, section 4)."""

from typing import NamedTuple

from outlast_api.architecture import Architecture
from outlast_api.training_spec import Objective

# The paper has a 7B and a 67B. This is about midway, on a logarithmic scale.
LARGE_MODEL_PARAMETERS = 20 * 10**9


class Recipe(NamedTuple):
    epochs: int
    learning_rate: float
    batch_size: int


# The paper gives no batch size for SFT.
_SFT = Recipe(epochs=4, learning_rate=1e-5, batch_size=128)
_LARGE_SFT = Recipe(epochs=2, learning_rate=5e-6, batch_size=128)
_DPO = Recipe(epochs=1, learning_rate=5e-6, batch_size=512)


def tuning_recipe(objective: Objective, model: Architecture) -> Recipe | None:
    """None for pretraining, whose defaults come from presets and scaling laws."""
    sft = _LARGE_SFT if model.parameters >= LARGE_MODEL_PARAMETERS else _SFT
    return {"sft": sft, "dpo": _DPO}.get(objective)
