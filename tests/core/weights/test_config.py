"""config.json: what is understood, and that all else is refused by name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_api.architecture import Llama3Scaling
from outlast_api.errors import InputError
from outlast_core.weights.config import architecture_of, check_window, config_of

SCALING = {
    "factor": 32.0,
    "high_freq_factor": 4.0,
    "low_freq_factor": 1.0,
    "original_max_position_embeddings": 8192,
    "rope_type": "llama3",
}


def config(model_type, layers, width, heads, kv_heads, ffn, vocab, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "hidden_act": "silu",
        "attention_dropout": 0.0,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.45.0",
        "use_cache": True,
        **more,
    }


QWEN = {"tie_word_embeddings": True, "use_sliding_window": False, "sliding_window": 32768}
LLAMA = config("llama", 16, 2048, 32, 8, 8192, 128256, tie_word_embeddings=True)
MISTRAL = config("mistral", 32, 4096, 32, 8, 14336, 32000, sliding_window=4096)
QWEN2 = config("qwen2", 24, 896, 14, 2, 4864, 151936, max_window_layers=21, use_mrope=False, **QWEN)
QWEN3 = config("qwen3", 28, 1024, 16, 8, 3072, 151936, head_dim=128, rope_scaling=None, **QWEN)


@pytest.mark.parametrize(
    ("settings", "count"),
    [(LLAMA, 1_235_814_400), (MISTRAL, 7_241_732_096), (QWEN2, 494_032_768), (QWEN3, 596_049_920)],
)
def test_published_shapes_have_their_sizes_and_survive_an_export(settings, count):
    model = architecture_of(settings)
    assert model.parameters == count
    assert architecture_of(config_of(model, model.max_positions)) == model


def test_versions_4_and_5_say_the_same():
    old = architecture_of(LLAMA | {"rope_theta": 500000, "rope_scaling": SCALING})
    new = architecture_of(LLAMA | {"rope_parameters": SCALING | {"rope_theta": 500000.0}})
    assert old == new
    assert (old.rope_base, old.rope_scaling) == (500000, Llama3Scaling(**SCALING))
    assert architecture_of(config_of(old, old.max_positions)) == old
    oldest = architecture_of(LLAMA | {"rope_scaling": {"type": "linear", "factor": 4}})
    assert (oldest.rope_base, oldest.rope_scaling.factor) == (10000, 4)


@pytest.mark.parametrize(
    ("base", "change", "message"),
    [
        (LLAMA, {"model_type": "gemma2"}, 'model_type: "gemma2" is not implemented'),
        (LLAMA, {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA, {"attention_bias": True}, "attention_bias"),
        (QWEN3, {"attention_bias": True}, "attention_bias"),
        (QWEN2, {"attention_bias": False}, "attention_bias"),
        (LLAMA, {"mlp_bias": True}, "mlp_bias"),
        (LLAMA, {"attention_dropout": 0.1}, "attention_dropout"),
        (LLAMA, {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"rope_scaling": {"type": "yarn", "factor": 4}}, 'rope_scaling.type: "yarn"'),
        (LLAMA, {"rope_scaling": {"factor": 4}}, "rope_scaling.factor"),
        (LLAMA, {"rope_parameters": {"rope_type": "dynamic"}}, "rope_parameters.rope_type"),
        (LLAMA, {"rope_parameters": SCALING | {"mscale": 2}}, "rope_parameters.mscale"),
        (LLAMA, {"rope_parameters": {"rope_theta": 5}, "rope_theta": 6}, "rope_theta"),
        (LLAMA, {"rope_parameters": {"rope_theta": 5}, "rope_scaling": SCALING}, "rope_scaling"),
        (LLAMA, {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (LLAMA, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        (LLAMA, {"sliding_window": 8}, "sliding_window"),
        (LLAMA, {"is_causal": False}, "is_causal"),
        (LLAMA, {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (QWEN2, {"use_sliding_window": True}, "use_sliding_window"),
        (QWEN3, {"layer_types": ["sliding_attention"] * 28}, "layer_types"),
        (MISTRAL, {"layer_types": ["full_attention"] * 32}, "layer_types"),
        (LLAMA, {"hidden_size": None}, "hidden_size is missing"),
        (LLAMA, {"vocab_size": "many"}, 'vocab_size: "many" should be a whole number'),
        (LLAMA, {"num_key_value_heads": 5}, "num_key_value_heads"),
        (LLAMA, {"head_dim": 7}, "head_dim"),
    ],
)
def test_a_setting_is_refused_by_name(base, change, message):
    with pytest.raises(InputError, match=f"^{message}"):
        architecture_of(base | change)


def test_a_window_is_refused_only_where_it_would_matter():
    model = architecture_of(MISTRAL)
    check_window(model, 4096)
    check_window(architecture_of(MISTRAL | {"sliding_window": None}), 4097)
    check_window(architecture_of(QWEN2), 10**6)
    with pytest.raises(InputError, match="sliding_window of 4096"):
        check_window(model, 4097)


NAMES = st.sampled_from([*QWEN2, *QWEN3, *SCALING, "rope_parameters", "rope_theta", "type"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)


@given(st.sampled_from([LLAMA, MISTRAL, QWEN2, QWEN3]), NAMES, VALUES)
def test_any_value_gives_a_model_or_a_message(base, name, value):
    try:
        model = architecture_of(base | {name: value})
    except InputError:
        return
    assert architecture_of(config_of(model, model.max_positions)) == model
