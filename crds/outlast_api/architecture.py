"""A decoder's full description, and the arithmetic of its size."""

from outlast_api.schema import Record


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

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def layer_parameters(self) -> int:
        attention = 2 * self.hidden_size * self.head_size * (self.heads + self.kv_heads)
        return attention + 3 * self.hidden_size * self.ffn_size + 2 * self.hidden_size

    @property
    def embedding_parameters(self) -> int:
        """The size of the embedding, and also that of the head."""
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        final_norm = self.hidden_size
        return self.layers * self.layer_parameters + final_norm + 2 * self.embedding_parameters
