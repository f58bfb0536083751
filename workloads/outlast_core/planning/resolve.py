"""Settles a spec's defaults. None of them may depend on the nodes."""

import math
from fractions import Fraction

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.training_spec import MAX_BATCH_SIZE
from outlast_core.data.prepared import PreparedData
from outlast_core.planning import scaling_laws
from outlast_core.planning.resolved import ResolvedJob, ResolvedTraining
from outlast_core.weights.config import check_window
from outlast_core.weights.pinning import Pinned

# Far below the range they were fitted on, the laws give batches too small to share between
# nodes, or runs of a handful of steps.
_SMALLEST_DEFAULT_BATCH = 8
_FEWEST_DEFAULT_STEPS = 100


def resolve_job(spec: JobSpec, data: PreparedData, origin: Pinned | None = None) -> ResolvedJob:
    """`origin` is what `pin_origin` gives."""
    model = resolve_model(spec, data.tokenizer.size if data.tokenizer else 0, origin)
    return ResolvedJob(
        model=model,
        data=data,
        training=resolve_training(spec, model, data.samples),
        objective=spec.objective,
        weights=origin.source if origin else None,
    )


def resolve_model(spec: JobSpec, tokenizer_size: int, origin: Pinned | None = None) -> Architecture:
    """`tokenizer_size` is 0 for a job without a tokenizer."""
    if origin:
        check_given_model(spec, origin.model, tokenizer_size)
        return origin.model
    model = spec.model.architecture(tokenizer_size)
    if not model.vocab_size:
        raise InputError(
            "spec.model.tokenizer: token shards do not say how large their vocabulary is; "
            "give the tokenizer, or a shape with vocabSize"
        )
    if model.vocab_size < tokenizer_size:
        field = "shape.vocabSize" if spec.model.shape else "preset"
        raise InputError(
            f"spec.model.{field}: a vocabulary of {model.vocab_size} is too small "
            f"for the tokenizer's {tokenizer_size} tokens"
        )
    return model


def check_given_model(spec: JobSpec, model: Architecture, tokenizer_size: int = 0) -> None:
    """What a spec with `weights` or `fromJob` could not check, as it lacks the model's sizes."""
    check_window(model, spec.data.sequence_length)
    if wrong := spec.wrong_pin(model):
        raise InputError("spec.{}: {}".format(*wrong))
    if model.vocab_size < tokenizer_size:
        raise InputError(
            f"spec.model.tokenizer: it has {tokenizer_size} tokens, and the weights have a "
            f"vocabulary of {model.vocab_size}; name the tokenizer that they were trained with"
        )


def resolve_training(
    spec: JobSpec, model: Architecture, epoch_samples: int | None
) -> ResolvedTraining:
    """`epoch_samples` may be None unless the length is in epochs; see `estimate_batch_size`."""
    training = spec.training
    samples = _samples(spec, epoch_samples)
    batch_size = _batch_size(spec, model, samples)
    if training.steps:
        steps = training.steps
    elif samples:
        steps = math.ceil(samples / batch_size)
    else:
        raise ValueError("a length in epochs needs the size of the data")
    warmup_steps = training.schedule.warmup_steps
    return ResolvedTraining(
        steps=steps,
        global_batch_size=batch_size,
        learning_rate=_learning_rate(spec, model, steps * batch_size),
        warmup_steps=min(2000, steps // 10) if warmup_steps is None else warmup_steps,
        schedule=training.schedule,
        optimizer=training.optimizer,
        precision=training.precision,
        seed=training.seed,
        validation_every=training.validation_every or min(1000, math.ceil(steps / 10)),
        validation_samples=training.validation_samples or batch_size,
        phases=training.phases,
    )


def estimate_batch_size(spec: JobSpec, model: Architecture) -> int:
    """The global batch, without reading data.

    It is exact unless the length is in epochs and the batch is left to the scaling law. Then it
    is that of a run of the compute-optimal length.
    """
    return _batch_size(spec, model, _samples(spec, None))


def _samples(spec: JobSpec, epoch_samples: int | None) -> Fraction | None:
    """The length of the run in sequences, where that does not depend on the batch."""
    if spec.training.tokens:
        return Fraction(spec.training.tokens, spec.data.sequence_length)
    if spec.training.epochs and epoch_samples:
        # As a decimal: in floats, 1.1 * 100 is a little more than 110.
        return Fraction(str(spec.training.epochs)) * epoch_samples
    return None


def _batch_size(spec: JobSpec, model: Architecture, samples: Fraction | None) -> int:
    if given := spec.training.global_batch_size or spec.model.as_preset.global_batch_size:
        return given
    length = spec.data.sequence_length
    scale = scaling_laws.model_scale(model, length)
    if spec.training.steps:
        batch_tokens = scaling_laws.batch_tokens_for_steps(scale, spec.training.steps)
    else:
        tokens = float(samples * length) if samples else scaling_laws.optimal_tokens(scale)
        batch_tokens = scaling_laws.BATCH_TOKENS.at(scale * tokens)
    size = min(max(round(batch_tokens / length), _SMALLEST_DEFAULT_BATCH), MAX_BATCH_SIZE)
    return max(1, min(size, samples // _FEWEST_DEFAULT_STEPS)) if samples else size


def _learning_rate(spec: JobSpec, model: Architecture, samples: int) -> float:
    if given := spec.training.learning_rate or spec.model.as_preset.learning_rate:
        return given
    length = spec.data.sequence_length
    compute = scaling_laws.model_scale(model, length) * samples * length
    # The law's rate grows without bound as runs get smaller.
    rate = scaling_laws.LEARNING_RATE.at(max(compute, scaling_laws.SMALLEST_FITTED_COMPUTE))
    # Rounded, so that the last bits of a machine's pow() do not reach the result.
    return float(f"{rate:.3g}")
