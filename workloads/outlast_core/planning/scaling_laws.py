"""The scaling laws of DeepSeek LLM (arXiv 2401.02954, section 3). Compute is in FLOPs."""

from dataclasses import dataclass

from outlast_api.architecture import Architecture

SMALLEST_FITTED_COMPUTE = 1e17


@dataclass(frozen=True)
class PowerLaw:
    coefficient: float
    exponent: float

    def at(self, compute: float) -> float:
        return float(self.coefficient * compute**self.exponent)

    def compute_for(self, value: float) -> float:
        return float((value / self.coefficient) ** (1 / self.exponent))


LEARNING_RATE = PowerLaw(0.3118, -0.1250)
BATCH_TOKENS = PowerLaw(0.2920, 0.3271)
MODEL_SCALE = PowerLaw(0.1715, 0.5243)
TRAINING_TOKENS = PowerLaw(5.8316, 0.4757)


def model_scale(model: Architecture, sequence_length: int) -> int:
    """The paper's M: FLOPs per token without the vocabulary. Compute is M times the tokens."""
    return 12 * model.layers * model.hidden_size * (6 * model.hidden_size + sequence_length)


def optimal_tokens(scale: int) -> float:
    """The length of the run for which a model of this scale is the best use of compute."""
    return TRAINING_TOKENS.at(MODEL_SCALE.compute_for(scale))


def batch_tokens_for_steps(scale: int, steps: int) -> float:
    """The batch B that the law gives for a run of `steps` times B tokens."""
    return float(BATCH_TOKENS.at(scale * steps) ** (1 / (1 - BATCH_TOKENS.exponent)))
