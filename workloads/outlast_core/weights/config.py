"""config.json, as `transformers` 4 and 5 write it. No setting is passed over."""

import json
import re
import sys
from typing import Any, NamedTuple, cast

from outlast_api.architecture import Architecture, Family, LinearScaling, Llama3Scaling
from outlast_api.errors import InputError
from outlast_core.data.prepared import PreparedData


class _Family(NamedTuple):
    class_name: str
    defaults: dict[str, Any]
    """What `transformers` takes for an absent setting, where the families differ."""


_FAMILIES: dict[Family, _Family] = {
    "llama": _Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": _Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": _Family(
        "Qwen2ForCausalLM", {"max_position_embeddings": 32768, "num_key_value_heads": 32}
    ),
    "qwen3": _Family(
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    ),
}
# Settings that change neither logits nor gradients.
_HARMLESS = re.compile(
    r"""_.* | .*_version | .*_token_ids? | (torch_)?dtype | use_cache | pretraining_tp
    | is_llama_config | transformers\.js_config | unsloth_\w+ | (model_)?name(_or_path)?
    | tokenizer_(class|padding_side) | (model_)?max_(seq_len|sequence_length|length)
    | (use_)?flash_att\w+ | attn_implementation | gradient_checkpointing | torchscript
    | return_dict\w* | output_\w+ | id2label | label2id | num_labels | problem_type
    | finetuning_task | task_specific_params | chunk_size_feed_forward | pruned_heads | prefix
    | use_bfloat16 | tf_legacy_loss | is_decoder
    | do_sample | temperature | top_[kp] | typical_p | min_length | early_stopping | num_beam\w+
    | \w+_penalty | \w*no_repeat_ngram_size | num_return_sequences | \w*suppress_tokens""",
    re.VERBOSE,
)
_MOST_LAYERS = 1024
_LARGEST_SIZE = 2**31


class _Settings:
    """Each setting is taken out as it is understood, so what remains is not implemented."""

    def __init__(self, given: dict[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def count(self, name: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        value = self.take(name, default)
        if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
            raise self._wrong(name, value, f"a whole number from 1 to {most:,}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.take(name, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self._wrong(name, value, "a positive number")
        return float(value)

    def section(self, name: str) -> _Settings:
        if not isinstance(value := self.take(name, {}), dict):
            raise self._wrong(name, value, "an object")
        return _Settings(value, f"{name}.")

    def one_of(self, name: str, *implemented: Any) -> Any:
        """The first is the default."""
        if (value := self.take(name, implemented[0])) not in implemented:
            choices = " or ".join(map(_shown, implemented))
            raise InputError(f"{self._setting(name, value)} is not implemented, only {choices}")
        return value

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def __bool__(self) -> bool:
        return bool(self._left)

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if value is not False and not _HARMLESS.fullmatch(name):
                raise InputError(f"{self._setting(name, value)} is not implemented")

    def _setting(self, name: str, value: Any) -> str:
        return f"{self._prefix}{name:.100}: {_shown(value)}"

    def _wrong(self, name: str, value: Any, expected: str) -> InputError:
        if value is None:
            return InputError(f"{self._prefix}{name} is missing")
        return InputError(f"{self._setting(name, value)} should be {expected}")


def _shown(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.100}"


def architecture_of(config: dict[str, Any]) -> Architecture:
    """Raises InputError with the name of the first setting that is wrong or not implemented."""
    if not config.get("model_type"):
        raise InputError("model_type is missing")
    family = cast(Family, _Settings(config).one_of("model_type", *_FAMILIES))
    settings = _Settings(_FAMILIES[family].defaults | config)
    settings.take("model_type")
    settings.one_of("architectures", [_FAMILIES[family].class_name])
    settings.one_of("hidden_act", "silu", "swish")
    settings.one_of("attention_dropout", 0)
    settings.one_of("is_causal", True)
    if family == "qwen2":
        settings.one_of("attention_bias", True)
    layers = settings.count("num_hidden_layers", most=_MOST_LAYERS)
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size = settings.count("head_dim", width // heads)
    rope_base, rope_scaling = _rope(settings)
    model = Architecture(
        family=family,
        layers=layers,
        hidden_size=width,
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        separate_head_size=None if head_size * heads == width else head_size,
        ffn_size=settings.count("intermediate_size"),
        vocab_size=settings.count("vocab_size"),
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        init_std=settings.number("initializer_range", 0.02),
        tied_embeddings=settings.one_of("tie_word_embeddings", False, True),
        sliding_window=_sliding_window(settings, family, layers),
        max_positions=settings.count("max_position_embeddings"),
    )
    settings.refuse_the_rest()
    if heads % model.kv_heads:
        raise InputError(f"num_key_value_heads: {model.kv_heads} does not divide the {heads} heads")
    if head_size % 2:
        raise InputError(f"head_dim: {head_size} should be even")
    return model


def _rope(settings: _Settings) -> tuple[float, LinearScaling | Llama3Scaling | None]:
    # Where a file has the old and the new form, versions 4 and 5 would each read their own.
    bases = {settings.number("rope_theta")} if "rope_theta" in settings else set()
    scalings = set()
    for name in "rope_scaling", "rope_parameters":
        if rope := settings.section(name):
            if "rope_theta" in rope:
                bases.add(rope.number("rope_theta"))
            scalings.add(_scaling(rope))
    settings.one_of("partial_rotary_factor", 1)
    if len(bases) > 1:
        raise InputError(f"rope_theta is given as both {min(bases)} and {max(bases)}")
    if len(scalings) > 1:
        raise InputError("rope_scaling and rope_parameters disagree; remove one")
    return next(iter(bases), 10000.0), next(iter(scalings), None)


def _scaling(rope: _Settings) -> LinearScaling | Llama3Scaling | None:
    rope.one_of("partial_rotary_factor", 1)
    name = "rope_type" if "rope_type" in rope else "type"
    kind = rope.one_of(name, "default", "linear", "llama3")
    rope.take("type")
    scaling: LinearScaling | Llama3Scaling | None = None
    if kind == "linear":
        scaling = LinearScaling(factor=rope.number("factor"))
    elif kind == "llama3":
        scaling = Llama3Scaling(
            factor=rope.number("factor"),
            low_freq_factor=rope.number("low_freq_factor"),
            high_freq_factor=rope.number("high_freq_factor"),
            original_max_position_embeddings=rope.count("original_max_position_embeddings"),
        )
        if scaling.high_freq_factor <= scaling.low_freq_factor:
            raise InputError("high_freq_factor should be greater than low_freq_factor")
    rope.refuse_the_rest()
    return scaling


def _sliding_window(settings: _Settings, family: Family, layers: int) -> int | None:
    if family == "mistral":
        return settings.count("sliding_window") if "sliding_window" in settings else None
    settings.one_of("layer_types", ["full_attention"] * layers)
    if family in ("qwen2", "qwen3"):
        # Qwen's window is only for the layers from `max_window_layers` on, and only if it is used.
        settings.take("sliding_window")
        first = settings.take("max_window_layers", 28)
        if not (type(first) is int and first >= layers):
            settings.one_of("use_sliding_window", False)
        settings.take("use_sliding_window")
    return None


def check_window(model: Architecture, sequence_length: int) -> None:
    """Within its sliding window, a model attends to all earlier tokens, as training does."""
    if model.sliding_window and sequence_length > model.sliding_window:
        raise InputError(
            f"spec.data.sequenceLength: the model has a sliding_window of {model.sliding_window}, "
            f"and training on longer sequences is not implemented; lower {sequence_length} to that"
        )


def length_warning(model: Architecture, longest: int) -> str | None:
    """No error, since this is how a model's context is extended."""
    if not model.max_positions or longest <= model.max_positions:
        return None
    return (
        f"the longest sample has {longest:,} tokens, and the model's max_position_embeddings is "
        f"{model.max_positions:,}; set spec.data.sequenceLength to that, unless this job is to "
        "extend the model's context"
    )


def trained_positions(model: Architecture, data: PreparedData) -> int:
    """The context of a job's result. Only samples that go past a model's own extend it."""
    return max(model.max_positions, data.longest) if model.max_positions else data.sequence_length


def config_of(model: Architecture, positions: int) -> dict[str, Any]:
    """In the form of `transformers` 4, which version 5 and vLLM read too."""
    scaling = model.rope_scaling
    config = {
        "architectures": [_FAMILIES[model.family].class_name],
        "model_type": model.family,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "intermediate_size": model.ffn_size,
        "vocab_size": model.vocab_size,
        "rope_theta": model.rope_base,
        "rope_scaling": scaling.model_dump(by_alias=False) if scaling else None,
        "rms_norm_eps": model.norm_epsilon,
        "initializer_range": model.init_std,
        "max_position_embeddings": positions,
        "hidden_act": "silu",
        "tie_word_embeddings": model.tied_embeddings,
    }
    if model.family == "llama":
        return config | {"attention_bias": False, "mlp_bias": False}
    return config | {"sliding_window": model.sliding_window}
