"""Small random models that `transformers` makes, and the engine's logits of any weights."""

import torch
import transformers
from transformers import AutoModelForCausalLM

from outlast_core.weights.pinning import pin_weights
from tests.train.jobs import make_job

SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 55,
    "vocab_size": 101,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-4,
}
# Of a head's six rotations, this keeps one, blends one and slows four.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
FAMILIES = {
    "llama": {"head_dim": 12, "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"head_dim": 6, "sliding_window": 13, "rope_parameters": LINEAR_ROPE},
    "qwen2": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
}


def random_model(family, **settings):
    """Its norms and biases are random too, so that none can be left out unnoticed."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name), 0.15, generator=random)
    return model


def load_export(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def job_from(weights, **settings):
    pinned = pin_weights(str(weights))
    return make_job(pinned.model, **settings).model_copy(update={"weights": pinned.source})
