"""The decoder under the names that `transformers` gives to LlamaForCausalLM."""

from typing import Any

from outlast_api.architecture import Architecture

CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
INDEX_NAME = "model.safetensors.index.json"

_MODULES = {
    "embedding.weight": "model.embed_tokens",
    "norm.weight": "model.norm",
    "head.weight": "lm_head",
}
_LAYER_MODULES = {
    "attention_norm.weight": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "feed_forward_norm.weight": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}
_FIELDS = {
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn_size": "intermediate_size",
    "vocab_size": "vocab_size",
    "rope_base": "rope_theta",
    "norm_epsilon": "rms_norm_eps",
    "init_std": "initializer_range",
}


def llama_name(parameter: str) -> str:
    if parameter in _MODULES:
        return f"{_MODULES[parameter]}.weight"
    _, index, inner = parameter.split(".", 2)
    return f"model.layers.{index}.{_LAYER_MODULES[inner]}.weight"


def llama_config(model: Architecture, sequence_length: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(model, ours) for ours, theirs in _FIELDS.items()},
        "head_dim": model.head_size,
        "max_position_embeddings": sequence_length,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
    }


def architecture_of(config: dict[str, Any]) -> Architecture:
    """The inverse of `llama_config`."""
    return Architecture(**{ours: config[theirs] for ours, theirs in _FIELDS.items()})
