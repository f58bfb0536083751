"""`spec.model`: where the weights come from, and the tokenizer."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from outlast_api.architecture import Architecture
from outlast_api.schema import Count, Location, Number, Section, Text, field_error

BYTE_TOKENIZER = "bytes"
MAX_TEMPLATE_LENGTH = 65_536

Kind = Literal["PretrainJob", "SFTJob", "DPOJob"]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Shape(Section):
    """The sizes of a decoder."""

    layers: Annotated[Count, Field(le=1024)]
    """Decoder layers."""
    hidden_size: Annotated[Count, Field(le=131_072)]
    """Width of the residual stream."""
    heads: Annotated[Count, Field(le=1024)]
    """Attention heads. hiddenSize / heads must be an even number."""
    kv_heads: Count | None = None
    """Key and value heads; must divide heads. Default: heads."""
    ffn_size: Annotated[Count, Field(le=1_048_576)] | None = None
    """Width of the feed-forward block. Default: 8/3 of hiddenSize, rounded up to 256."""
    vocab_size: Annotated[Count, Field(le=4_194_304)] | None = None
    """Rows of the embedding. Default: the tokenizer's size, rounded up to 128."""

    @property
    def kv_heads_or_default(self) -> int:
        return self.kv_heads or self.heads

    @property
    def ffn_size_or_default(self) -> int:
        return self.ffn_size or _round_up(-(-8 * self.hidden_size // 3), 256)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % (2 * self.heads):
            raise field_error(
                "heads",
                f"{self.heads} heads do not split hiddenSize {self.hidden_size} "
                "into heads of an even size",
            )
        if self.heads % self.kv_heads_or_default:
            raise field_error("kvHeads", f"{self.kv_heads} does not divide heads ({self.heads})")
        return self


@dataclass(frozen=True)
class Preset:
    shape: Shape
    global_batch_size: int | None = None
    learning_rate: float | None = None


def _shape(layers: int, width: int, heads: int, kv_heads: int, vocab: int | None = None) -> Shape:
    return Shape.model_construct(
        layers=layers, hidden_size=width, heads=heads, kv_heads=kv_heads, vocab_size=vocab
    )


PresetName = Literal["tiny", "small", "medium", "deepseek-llm-7b", "deepseek-llm-67b"]

# `small` and `medium` are the first two shapes of the paper's scaling study.
PRESETS: dict[PresetName, Preset] = {
    "tiny": Preset(_shape(4, 128, 4, 2)),
    "small": Preset(_shape(8, 512, 8, 8)),
    "medium": Preset(_shape(12, 768, 12, 12)),
    "deepseek-llm-7b": Preset(_shape(30, 4096, 32, 32, 102_400), 2304, 4.2e-4),
    "deepseek-llm-67b": Preset(_shape(95, 8192, 64, 8, 102_400), 4608, 3.2e-4),
}
PUBLISHED_PRESETS = ("deepseek-llm-7b", "deepseek-llm-67b")


class JobReference(Section):
    """Another job in the same namespace, or for `outlast run` in the same file."""

    kind: Kind
    """Its kind."""
    name: Annotated[str, Field(min_length=1, max_length=253)]
    """Its metadata.name."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class CheckpointReference(Section):
    """A checkpoint in another job's output. `outlast checkpoints` lists them."""

    output: Location
    """That job's output. A relative path starts at the job file's folder."""
    step: Annotated[Count, Field(le=10**9)]
    """The checkpoint's step."""
    name: Annotated[str, Field(max_length=100)] | None = None
    """The checkpoint's name, for one that is set aside. Default: the step's that is in force."""


ONE_ORIGIN = "give exactly one of preset, shape, weights, fromJob and fromCheckpoint"
SETTINGS_OF_NEW_MODELS = ("rope_base", "norm_epsilon", "init_std")


class ModelSpec(Section):
    """The model. Give exactly one of preset, shape, weights, fromJob and fromCheckpoint."""

    preset: PresetName | None = None
    """A named shape, with random weights. The DeepSeek presets also bring their batch size and
    learning rate for pretraining."""
    shape: Shape | None = None
    """The sizes of a model of your own, with random weights."""
    weights: Location | None = None
    """A model to start from: hf://ORG/NAME, a Hugging Face folder, or a job's output or
    checkpoint. A relative path starts at the job file's folder."""
    from_job: JobReference | None = None
    """A job whose finished model to start from. This job waits until that one has succeeded."""
    from_checkpoint: CheckpointReference | None = None
    """A checkpoint to branch from, with its optimizer state, step count and data position."""
    tokenizer: Location | None = None
    """A tokenizer.json, a folder that holds one, or `bytes`, which needs no file. Default: that
    of the weights; without weights, `bytes` for text and none for token shards."""
    end_token: Text | None = None
    """The token that ends each document. Default: the tokenizer's own."""
    chat_template: Annotated[str, Field(min_length=1, max_length=MAX_TEMPLATE_LENGTH)] | None = None
    """SFTJob and DPOJob only. The text of a Jinja chat template, as `transformers` takes it.
    Default: the model's own, else DeepSeek LLM's."""
    rope_base: Annotated[Number, Field(gt=1)] = 10000.0
    """Base of the rotary position embedding, for a preset or shape."""
    norm_epsilon: Annotated[Number, Field(gt=0)] = 1e-6
    """Epsilon of RMSNorm, for a preset or shape."""
    init_std: Annotated[Number, Field(gt=0)] = 0.006
    """Standard deviation of the initial weights, for a preset or shape."""

    @model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        origins = self.preset, self.shape, self.weights, self.from_job, self.from_checkpoint
        if len(origins) - origins.count(None) != 1:
            raise ValueError(ONE_ORIGIN)
        for name in () if self.is_new else SETTINGS_OF_NEW_MODELS:
            field = type(self).model_fields[name]
            if getattr(self, name) != field.default:
                raise field_error(str(field.alias), "comes with the weights; remove it")
        return self

    @property
    def is_new(self) -> bool:
        """Whether the weights start at random. Only then does the spec hold the model's sizes."""
        return bool(self.preset or self.shape)

    @property
    def as_preset(self) -> Preset:
        """The named preset, or the given shape as one."""
        if self.shape:
            return Preset(self.shape)
        assert self.preset
        return PRESETS[self.preset]

    def architecture(self, tokenizer_size: int = 0) -> Architecture:
        """`tokenizer_size` matters only to a shape that has no vocabSize."""
        shape = self.as_preset.shape
        return Architecture(
            layers=shape.layers,
            hidden_size=shape.hidden_size,
            heads=shape.heads,
            kv_heads=shape.kv_heads_or_default,
            ffn_size=shape.ffn_size_or_default,
            vocab_size=shape.vocab_size or _round_up(tokenizer_size, 128),
            rope_base=self.rope_base,
            norm_epsilon=self.norm_epsilon,
            init_std=self.init_std,
        )
