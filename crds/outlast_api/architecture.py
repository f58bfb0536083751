"""A decoder's full description, and the arithmetic of its size."""

from typing import Literal

from outlast_api.schema import Record

Family = Literal["llama", "mistral", "qwen2", "qwen3"]


class LinearScaling(Record):
    """Slows every rotation by `factor`."""

    rope_type: Literal["linear"] = "linear"
    factor: float


class Llama3Scaling(Record):
    """Slows by `factor` only the rotations that were slow for the original context."""

    rope_type: Literal["llama3"] = "llama3"
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Architecture(Record):
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    ffn_size: int
    vocab_size: int
    rope_base: float = 10000.0
    norm_epsilon: float = 1e-6
    init_std: float = 0.006
    family: Family = "llama"
    separate_head_size: int | None = None
    """Where the heads do not add up to `hidden_size`."""
    tied_embeddings: bool = False
    """Whether the head is the embedding."""
    rope_scaling: LinearScaling | Llama3Scaling | None = None
    sliding_window: int | None = None
    """The most tokens that one attends to. No job trains on longer sequences."""
    max_positions: int | None = None
    """The context that imported weights were made for."""

    @property
    def head_size(self) -> int:
        return self.separate_head_size or self.hidden_size // self.heads

    @property
    def has_biases(self) -> bool:
        """On queries, keys and values."""
        return self.family == "qwen2"

    @property
    def has_head_norms(self) -> bool:
        """On each head of the queries and keys."""
        return self.family == "qwen3"

    @property
    def layer_parameters(self) -> int:
        attention = 2 * self.hidden_size * self.head_size * (self.heads + self.kv_heads)
        biases = self.has_biases * self.head_size * (self.heads + 2 * self.kv_heads)
        norms = 2 * self.hidden_size + self.has_head_norms * 2 * self.head_size
        return attention + biases + norms + 3 * self.hidden_size * self.ffn_size

    @property
    def embedding_parameters(self) -> int:
        """The size of the embedding, and also that of the head."""
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        final_norm = self.hidden_size
        ends = (1 if self.tied_embeddings else 2) * self.embedding_parameters
        return self.layers * self.layer_parameters + final_norm + ends
