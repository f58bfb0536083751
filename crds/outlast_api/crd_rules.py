"""The models' validators again in CEL, so that `kubectl apply` refuses a wrong job itself.

A rule's `self` already has its defaults. What has no rule here fails the job when the operator
first reads it.
"""

import json
from collections.abc import Callable

from outlast_api.data_spec import DataSpec
from outlast_api.job import CheckpointSpec, NodesSpec, PretrainJob, PretrainSpec
from outlast_api.model_spec import PRESETS, ModelSpec, Shape
from outlast_api.schema import Record
from outlast_api.training_spec import TrainingSpec

Rule = dict[str, str]

MAX_NAME_LENGTH = 63
"""A job's name is the value of a label on its pods."""


def _rule(holds: str, field: str, message: str, *values: str) -> Rule:
    """`message` has a %d for each of the CEL expressions in `values`."""
    rule = {"rule": holds, "fieldPath": f".{field}"} if field else {"rule": holds}
    if values:
        return rule | {"messageExpression": f"'{message}'.format([{', '.join(values)}])"}
    return rule | {"message": message}


def _size(of_shape: str, of_preset: Callable[[Shape], int]) -> str:
    """A size of the model of a spec, whether that has a shape or a preset."""
    table = json.dumps({name: of_preset(preset.shape) for name, preset in PRESETS.items()})
    of_shape = of_shape.replace("shape.", "self.model.shape.")
    return f"(has(self.model.shape) ? ({of_shape}) : {table}[self.model.preset])"


def _layout_rules() -> list[Rule]:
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
        "sequenceLength": "self.data.sequenceLength",
    }
    checks = [
        (f"{size} % {tp} == 0", "parallelism.tp", f"%d does not divide {name} (%d)", tp, size)
        for name, size in split_by_tp.items()
    ]
    too_deep = "%d stages are more than the %d layers"
    too_few = "tp %d and pp %d need %d workers, but spec.nodes gives %d"
    rules = []
    # Each rule stays silent after an earlier one has spoken, so that there is one message.
    excuses = ["has(self.model.preset) == has(self.model.shape)"]
    for holds, *complaint in [
        *checks,
        (f"{pp} <= {layers}", "parallelism.pp", too_deep, pp, layers),
        (f"{tp} * {pp} <= {workers}", "parallelism", too_few, tp, pp, f"{tp} * {pp}", workers),
    ]:
        rules.append(_rule(" || ".join([*excuses, holds]), *complaint))
        excuses.append(f"!({holds})")
    return rules


def _immutable(field: str) -> Rule:
    message = "cannot change once the job exists; make a new job, with a new output"
    return _rule(f"self.{field} == oldSelf.{field}", field, message)


def _weighted_alike(field: str) -> Rule:
    holds = f"self.{field}.all(s, has(s.weight)) || self.{field}.all(s, !has(s.weight))"
    return _rule(holds, field, "give a weight for every source or for none")


RULES: dict[type[Record], list[Rule]] = {
    PretrainJob: [
        _rule(
            f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
            "",
            f"metadata.name must have at most {MAX_NAME_LENGTH} characters",
        )
    ],
    PretrainSpec: [*map(_immutable, ["model", "data", "training", "output"]), *_layout_rules()],
    ModelSpec: [
        _rule("has(self.preset) != has(self.shape)", "", "give exactly one of preset and shape")
    ],
    Shape: [
        _rule(
            "self.hiddenSize % (2 * self.heads) == 0",
            "heads",
            "%d heads do not split hiddenSize %d into heads of an even size",
            "self.heads",
            "self.hiddenSize",
        ),
        _rule(
            "!has(self.kvHeads) || self.heads % self.kvHeads == 0",
            "kvHeads",
            "%d does not divide heads (%d)",
            "self.kvHeads",
            "self.heads",
        ),
    ],
    DataSpec: [_weighted_alike("sources"), _weighted_alike("validation")],
    TrainingSpec: [
        _rule(
            "[has(self.tokens), has(self.steps), has(self.epochs)].exists_one(given, given)",
            "",
            "give exactly one of tokens, steps and epochs",
        )
    ],
    NodesSpec: [
        _rule(
            "self.min <= self.count", "min", "%d is more than count (%d)", "self.min", "self.count"
        ),
        _rule(
            "self.gpusPerNode == 0 || "
            "self.?workersPerNode.orValue(self.gpusPerNode) == self.gpusPerNode",
            "workersPerNode",
            "a GPU node runs one worker per GPU; remove it",
        ),
    ],
    CheckpointSpec: [
        _rule(
            "duration(self.maxInterval) > duration('0s')", "maxInterval", "must be longer than zero"
        )
    ],
}
