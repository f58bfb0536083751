"""The scaling laws of DeepSeek LLM (arXiv 2401.02954, section 3). Compute is in FLOPs."""

from dataclasses import dataclass

from outlast_api.architecture import Architecture


@dataclass(frozen=True)
class PowerLaw:
    coefficient: float
    exponent: float
    fitted: tuple[float, float]
    """The least and the most compute that it was measured at."""

    def at(self, compute: float) -> float:
        return float(self.coefficient * compute**self.exponent)

    def compute_for(self, value: float) -> float:
        return float((value / self.coefficient) ** (1 / self.exponent))


@dataclass(frozen=True)
class Laws:
    """What is best at each compute."""

    model_scale: PowerLaw
    tokens: PowerLaw
    batch_tokens: PowerLaw
    learning_rate: PowerLaw

    def optimal_tokens(self, scale: int) -> float:
        """The length of the run for which a model of this scale is the best use of compute."""
        return self.tokens.at(self.model_scale.compute_for(scale))

    def batch_tokens_for_steps(self, scale: int, steps: int) -> float:
        """The batch B that the law gives for a run of `steps` times B tokens."""
        law = self.batch_tokens
        return float(law.at(scale * steps) ** (1 / (1 - law.exponent)))

    def safe_rate(self, compute: float) -> float:
        """The law's rate grows without bound as runs get smaller."""
        return self.learning_rate.at(max(compute, self.learning_rate.fitted[0]))


PAPER = Laws(
    model_scale=PowerLaw(0.1715, 0.5243, (1e17, 3e20)),
    tokens=PowerLaw(5.8316, 0.4757, (1e17, 3e20)),
    batch_tokens=PowerLaw(0.2920, 0.3271, (1e17, 1e20)),
    learning_rate=PowerLaw(0.3118, -0.1250, (1e17, 1e20)),
)


def model_scale(model: Architecture, sequence_length: int) -> int:
    """The paper's M: FLOPs per token without the vocabulary. Compute is M times the tokens."""
    return model.layers * layer_scale(model.hidden_size, sequence_length)


def layer_scale(hidden_size: int, sequence_length: int) -> int:
    return 12 * hidden_size * (6 * hidden_size + sequence_length)
