"""Settles a spec's defaults. None of them may depend on the nodes."""

import math
from fractions import Fraction

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.training_spec import MAX_BATCH_SIZE, DPOTraining, Schedule, TrainingPhase
from outlast_core.data.prepared import PreparedData
from outlast_core.planning.recipe import tuning_recipe
from outlast_core.planning.resolved import Budget, ResolvedJob, ResolvedTraining
from outlast_core.planning.scaling_laws import PAPER, Laws, model_scale
from outlast_core.weights.config import check_window
from outlast_core.weights.pinning import Pinned

# Far below the range they were fitted on, the laws give batches too small to share between
# nodes, or runs of a handful of steps.
_SMALLEST_DEFAULT_BATCH = 8
_FEWEST_DEFAULT_STEPS = 100
# Given weights go on at the rate at which the recipe's pretraining would have ended.
_TRAINED_MODEL_TOKENS = 2e12
_FINAL_FACTOR = 0.1


def resolve_job(spec: JobSpec, data: PreparedData, origin: Pinned | None = None) -> ResolvedJob:
    """`origin` is what `pin_origin` gives. The phases' sources are left to `on_course`."""
    model = resolve_model(spec, data.tokenizer.size if data.tokenizer else 0, origin)
    sample_tokens = None if spec.objective == "pretrain" else mean_sample_tokens(data)
    return ResolvedJob(
        model=model,
        data=data,
        training=resolve_training(spec, model, data.samples, sample_tokens),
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
    spec: JobSpec,
    model: Architecture,
    epoch_samples: int | None,
    sample_tokens: Fraction | None = None,
    laws: Laws = PAPER,
) -> ResolvedTraining:
    """The data's sizes may be None if `has_known_length`; see also `estimate_batch_size`."""
    training = spec.training
    samples = _samples(spec, model, epoch_samples, sample_tokens)
    batch_size = _batch_size(spec, model, samples, epoch_samples, laws)
    if training.steps:
        steps = training.steps
    elif samples:
        steps = math.ceil(samples / batch_size)
    else:
        raise ValueError("this length needs the size of the data")
    warmup_steps = training.schedule.warmup_steps
    resolved = ResolvedTraining(
        steps=steps,
        global_batch_size=batch_size,
        learning_rate=_learning_rate(spec, model, steps * batch_size, laws),
        warmup_steps=default_warmup(steps) if warmup_steps is None else warmup_steps,
        schedule=Schedule.model_validate(training.schedule.model_dump()),
        optimizer=training.optimizer,
        precision=training.precision,
        seed=training.seed,
        validation_every=training.validation_every or min(1000, math.ceil(steps / 10)),
        validation_samples=training.validation_samples or batch_size,
    )
    resolved = with_phases(resolved, training.phases, None if training.steps else batch_size)
    if isinstance(training, DPOTraining):
        return resolved.model_copy(update={"beta": training.beta})
    return resolved


def default_warmup(steps: int) -> int:
    return min(2000, steps // 10)


def with_phases(
    training: ResolvedTraining, phases: list[TrainingPhase], samples_a_step: int | None
) -> ResolvedTraining:
    """For a training that has none. `samples_a_step` turns its steps into a length in samples."""
    kept = [
        phase.model_copy(update={"sources": None})
        for phase in phases
        if phase.learning_rate or phase.global_batch_size or phase.skip_steps
    ]
    training = training.model_copy(update={"phases": kept})
    if not (samples_a_step and any(phase.global_batch_size for phase in kept)):
        return training
    training = training.model_copy(update={"budget": Budget(training.steps, samples_a_step)})
    return training.model_copy(update={"steps": training.step_reaching(training.length)})


def has_known_length(spec: JobSpec) -> bool:
    """Whether the number of steps follows from the spec alone."""
    return bool(spec.training.steps or (spec.training.tokens and spec.objective == "pretrain"))


def mean_sample_tokens(data: PreparedData) -> Fraction:
    """Of the conversations or pairs that a job draws, prompts included."""
    weighted, total = Fraction(0), Fraction(0)
    for source in data.first_sources:
        samples = source.samples(data.sequence_length)
        share = Fraction(source.weight or samples)
        weighted, total = weighted + share * source.tokens / samples, total + share
    return weighted / total


def estimate_batch_size(spec: JobSpec, model: Architecture) -> int:
    """The global batch, without reading data.

    For pretraining it is exact unless the length is in epochs and the batch is left to the
    scaling law. Then it is that of a run of the compute-optimal length. For fine-tuning it is
    exact unless the data is too small for the recipe's batch.
    """
    return _batch_size(spec, model, _samples(spec, model, None, None), None, PAPER)


def _samples(
    spec: JobSpec, model: Architecture, epoch_samples: int | None, sample_tokens: Fraction | None
) -> Fraction | None:
    """The length of the run in samples, where that does not depend on the batch."""
    training, recipe = spec.training, tuning_recipe(spec.objective, model)
    if training.tokens:
        each = sample_tokens if recipe else Fraction(spec.data.sequence_length)
        return training.tokens / each if each else None
    epochs = training.epochs or (recipe and recipe.epochs)
    if epochs and epoch_samples and not training.steps:
        # As a decimal: in floats, 1.1 * 100 is a little more than 110.
        return Fraction(str(epochs)) * epoch_samples
    return None


def _batch_size(
    spec: JobSpec,
    model: Architecture,
    samples: Fraction | None,
    epoch_samples: int | None,
    laws: Laws,
) -> int:
    if spec.training.global_batch_size:
        return spec.training.global_batch_size
    if recipe := tuning_recipe(spec.objective, model):
        size = samples // _FEWEST_DEFAULT_STEPS if samples else recipe.batch_size
        size = min(max(size, _SMALLEST_DEFAULT_BATCH), recipe.batch_size)
        return min(size, epoch_samples or size)
    if spec.model.preset and (given := spec.model.as_preset.global_batch_size):
        return given
    length = spec.data.sequence_length
    scale = model_scale(model, length)
    if spec.training.steps:
        batch_tokens = laws.batch_tokens_for_steps(scale, spec.training.steps)
    else:
        tokens = float(samples * length) if samples else laws.optimal_tokens(scale)
        batch_tokens = laws.batch_tokens.at(scale * tokens)
    size = min(max(round(batch_tokens / length), _SMALLEST_DEFAULT_BATCH), MAX_BATCH_SIZE)
    return max(1, min(size, samples // _FEWEST_DEFAULT_STEPS)) if samples else size


def _learning_rate(spec: JobSpec, model: Architecture, samples: int, laws: Laws) -> float:
    if spec.training.learning_rate:
        return spec.training.learning_rate
    if recipe := tuning_recipe(spec.objective, model):
        return recipe.learning_rate
    if spec.model.preset and (given := spec.model.as_preset.learning_rate):
        return given
    length = spec.data.sequence_length
    scale = model_scale(model, length)
    tokens = float(samples * length)
    if not spec.model.is_new:
        # The law is for random weights, and its rate for a short run would wreck trained ones.
        tokens = max(tokens, _TRAINED_MODEL_TOKENS)
    rate = laws.safe_rate(scale * tokens)
    # Rounded, so that the last bits of a machine's pow() do not reach the result.
    return float(f"{rate if spec.model.is_new else rate * _FINAL_FACTOR:.3g}")
