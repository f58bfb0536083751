"""The models' validators again in CEL, so that `kubectl apply` refuses a wrong job itself.

A rule's `self` already has the CRD's defaults. What has no rule here or in crd_field_rules.py
fails the job when the operator first reads it. Wrap a rule that stored jobs may break in
`once_written`.
"""

import json
from collections.abc import Callable

from outlast_api.cel import Rule, once_written, rule
from outlast_api.crd_edit_rules import EDIT_RULES, fixed_settings
from outlast_api.data_spec import WEIGHTED_ALIKE, DataSpec
from outlast_api.job import (
    ONLY_FOR_PRETRAINING,
    ONLY_FOR_TUNING,
    DPOSpec,
    Job,
    NodesSpec,
    PretrainSpec,
    SFTSpec,
)
from outlast_api.model_spec import (
    ONE_ORIGIN,
    PRESETS,
    SETTINGS_OF_NEW_MODELS,
    JobReference,
    ModelSpec,
    Shape,
)
from outlast_api.recovery_spec import CheckpointSpec
from outlast_api.schema import Record
from outlast_api.training_spec import (
    EMPTY_PHASE,
    PHASES_OF_DPO,
    DPOTraining,
    TrainingPhase,
    TrainingSpec,
    TuningTraining,
)

MAX_NAME_LENGTH = 63
"""A job's name is the value of a label on its pods."""


def _size(of_shape: str, of_preset: Callable[[Shape], int]) -> str:
    """A size of the model of a spec, whether that has a shape or a preset."""
    table = json.dumps({name: of_preset(preset.shape) for name, preset in PRESETS.items()})
    of_shape = of_shape.replace("shape.", "self.model.shape.")
    return f"(has(self.model.shape) ? ({of_shape}) : {table}[self.model.preset])"


def _layout_rules(fixed_length: bool) -> list[Rule]:
    tp, pp = "self.parallelism.?tp.orValue(1)", "self.parallelism.?pp.orValue(1)"
    layers = _size("shape.layers", lambda shape: shape.layers)
    workers = (
        "self.nodes.count * (self.nodes.gpusPerNode > 0 "
        "? self.nodes.gpusPerNode : self.nodes.?workersPerNode.orValue(1))"
    )
    split_by_tp = {
        "heads": _size("shape.heads", lambda shape: shape.heads),
        "kvHeads": _size(
            "shape.?kvHeads.orValue(shape.heads)", lambda shape: shape.kv_heads_or_default
        ),
        "ffnSize": _size(
            "shape.?ffnSize.orValue(((8 * shape.hiddenSize + 2) / 3 + 255) / 256 * 256)",
            lambda shape: shape.ffn_size_or_default,
        ),
    }
    if fixed_length:
        split_by_tp["sequenceLength"] = "self.data.sequenceLength"
    checks = [
        (f"{size} % {tp} == 0", "parallelism.tp", f"%d does not divide {name} (%d)", tp, size)
        for name, size in split_by_tp.items()
    ]
    too_deep = "%d stages are more than the %d layers"
    chunks = "self.parallelism.?interleave.orValue(1)"
    too_fine = "%d chunks in each of %d stages are more than the %d layers", chunks, pp, layers
    too_few = "tp %d and pp %d need %d workers, but spec.nodes gives %d"
    rules = []
    # Each rule stays silent after an earlier one has spoken, so that there is one message.
    unsized, excuses = "has(self.model.preset) == has(self.model.shape)", list[str]()
    for holds, *complaint in [
        *checks,
        (f"{pp} <= {layers}", "parallelism.pp", too_deep, pp, layers),
        (f"{pp} == 1 || {pp} * {chunks} <= {layers}", "parallelism.interleave", *too_fine),
    ]:
        rules.append(rule(" || ".join([unsized, *excuses, holds]), *complaint))
        excuses.append(f"!({holds})")
    enough = f"(!({unsized}) && ({' || '.join(excuses)})) || {tp} * {pp} <= {workers}"
    return [*rules, rule(enough, "parallelism", too_few, tp, pp, f"{tp} * {pp}", workers)]


def _immutable(field: str) -> Rule:
    message = "cannot change once the job exists; make a new job, with a new output"
    return rule(f"self.{field} == oldSelf.{field}", field, message)


def _weighted_alike(field: str) -> Rule:
    holds = f"self.{field}.all(s, has(s.weight)) || self.{field}.all(s, !has(s.weight))"
    return rule(f"!has(self.{field}) || {holds}", field, WEIGHTED_ALIKE)


def _given(*fields: str) -> str:
    """How many of these fields are set."""
    return f"[{', '.join(f'has(self.{field})' for field in fields)}].filter(given, given).size()"


def _comes_with_weights(name: str) -> Rule:
    field = ModelSpec.model_fields[name]
    holds = f"has(self.preset) || has(self.shape) || self.{field.alias} == {field.default:f}"
    return rule(holds, str(field.alias), "comes with the weights; remove it")


_FIXED = [*map(_immutable, ["model", "data", "output"])]
_LENGTHS = _given("tokens", "steps", "epochs")
_AT_MOST_ONE_LENGTH = rule(f"{_LENGTHS} <= 1", "", "give at most one of tokens, steps and epochs")
_TUNING_RULES = [
    *_FIXED,
    *_layout_rules(fixed_length=False),
    rule("!self.data.maskBetweenDocuments", "data.maskBetweenDocuments", ONLY_FOR_PRETRAINING),
    *(
        rule(
            f"self.data.{key}.all(s, s.textField == 'text')",
            f"data.{key}",
            f"textField: {ONLY_FOR_PRETRAINING}",
        )
        for key in ("sources", "validation")
    ),
    rule(
        "!has(self.training.phases) || self.training.phases.all(p, "
        "!has(p.sources) || p.sources.all(s, s.textField == 'text'))",
        "training.phases",
        f"textField: {ONLY_FOR_PRETRAINING}",
    ),
]

RULES: dict[type[Record], list[Rule]] = {
    Job: [
        rule(
            f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
            "",
            f"metadata.name must have at most {MAX_NAME_LENGTH} characters",
        ),
        once_written(
            rule(
                "!has(self.spec.model.fromJob) || self.spec.model.fromJob.kind != self.kind "
                "|| self.spec.model.fromJob.name != self.metadata.name",
                "spec.model.fromJob",
                "the references form a cycle: %s %s -> %s %s",
                *["self.kind", "self.metadata.name"] * 2,
            ),
            unchanged="true",  # neither the name nor the model can change
        ),
        *EDIT_RULES,
    ],
    PretrainSpec: [
        *_FIXED,
        *_layout_rules(fixed_length=True),
        rule("!has(self.model.chatTemplate)", "model.chatTemplate", ONLY_FOR_TUNING),
    ],
    SFTSpec: _TUNING_RULES,
    DPOSpec: _TUNING_RULES,
    ModelSpec: [
        rule(
            f"{_given('preset', 'shape', 'weights', 'fromJob', 'fromCheckpoint')} == 1",
            "",
            ONE_ORIGIN,
        ),
        *map(_comes_with_weights, SETTINGS_OF_NEW_MODELS),
    ],
    # Only here: a name in a file for `outlast run` may be any text.
    JobReference: [
        rule("self.name.matches('^[a-z0-9][-a-z0-9.]*$')", "name", "is not the name of a resource")
    ],
    Shape: [
        rule(
            "self.hiddenSize % (2 * self.heads) == 0",
            "heads",
            "%d heads do not split hiddenSize %d into heads of an even size",
            "self.heads",
            "self.hiddenSize",
        ),
        rule(
            "!has(self.kvHeads) || self.heads % self.kvHeads == 0",
            "kvHeads",
            "%d does not divide heads (%d)",
            "self.kvHeads",
            "self.heads",
        ),
    ],
    DataSpec: [_weighted_alike("sources"), _weighted_alike("validation")],
    TrainingSpec: [
        rule(f"{_LENGTHS} == 1", "", "give exactly one of tokens, steps and epochs"),
        *fixed_settings(),
    ],
    TuningTraining: [_AT_MOST_ONE_LENGTH, *fixed_settings()],
    DPOTraining: [
        _AT_MOST_ONE_LENGTH,
        *fixed_settings("beta"),
        rule(
            "!has(self.phases) || self.phases.all(p, !has(p.sources) && !has(p.globalBatchSize))",
            "phases",
            PHASES_OF_DPO,
        ),
    ],
    TrainingPhase: [
        rule(
            "has(self.learningRate) || has(self.globalBatchSize) || has(self.sources) "
            "|| self.?skipSteps.orValue(0) > 0",
            "",
            EMPTY_PHASE,
        ),
        _weighted_alike("sources"),
    ],
    NodesSpec: [
        rule(
            "self.min <= self.count", "min", "%d is more than count (%d)", "self.min", "self.count"
        ),
        rule(
            "self.gpusPerNode == 0 || "
            "self.?workersPerNode.orValue(self.gpusPerNode) == self.gpusPerNode",
            "workersPerNode",
            "a GPU node runs one worker per GPU; remove it",
        ),
    ],
    CheckpointSpec: [
        rule("self.maxInterval.matches('[1-9]')", "maxInterval", "must be longer than zero")
    ],
}
