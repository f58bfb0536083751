"""The job that makes the best use of some compute, by a set of laws."""

from contextlib import suppress
from dataclasses import dataclass, replace

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_api.job import MAX_NODES
from outlast_api.quantities import MAX_TOKENS
from outlast_core.planning.devices import Device
from outlast_core.planning.planner import NothingFitsError, Plan, plan_layout
from outlast_core.planning.resolved import ResolvedTraining
from outlast_core.planning.scaling_laws import Laws, model_scale
from outlast_core.scaling.shapes import shape_near
from outlast_core.scaling.template import FEWEST_FLOPS, MOST_FLOPS, Template

GPUS_PER_NODE = 8
_DAY = 86_400
_USUAL_DAYS = 30
_FIRST_GUESS_OF_MFU = 0.4
_ROUNDS = 8
_CLOSE_ENOUGH = 0.97


@dataclass(frozen=True)
class Suggestion:
    flops: float
    template: Template
    model: Architecture
    training: ResolvedTraining
    plan: Plan

    @property
    def days(self) -> float:
        return self.training.steps * self.plan.step_seconds / _DAY


@dataclass(frozen=True)
class Adviser:
    template: Template
    laws: Laws
    device: Device
    sequence_length: int
    vocab_size: int | None
    """If the job states one."""
    tokenizer_size: int

    def for_flops(self, flops: float) -> Suggestion:
        """On the template's nodes. The tokens make up for a shape that is a little off."""
        length = self.sequence_length
        shape = shape_near(self.laws.model_scale.at(flops), length)
        unset = dict.fromkeys(["spec.training.globalBatchSize", "spec.training.learningRate"])
        shaped = self.template.shaped(shape, self.vocab_size).changed(unset)
        spec = shaped.changed({"spec.training.steps": 1}).job.spec
        model = spec.model.architecture(self.tokenizer_size)
        tokens = int(float(f"{max(flops / model_scale(model, length), 1):.4g}"))
        if tokens > MAX_TOKENS:
            raise InputError(f"the laws ask for {tokens:.3g} tokens, more than a job can take")
        training = shaped.training_for(tokens, self.laws)
        settings = {
            "spec.training.tokens": tokens,
            "spec.training.globalBatchSize": training.global_batch_size,
            "spec.training.learningRate": training.learning_rate,
        }
        plan = plan_layout(spec, model, training.global_batch_size, spec.nodes.count, self.device)
        return Suggestion(flops, shaped.changed(settings), model, training, plan)

    def on_enough_gpus(self, flops: float) -> Suggestion:
        """The fewest, as a power of two, that hold the model and finish within a month."""
        most = MAX_NODES * GPUS_PER_NODE
        at_peak = flops / (self.device.peak_flops * _USUAL_DAYS * _DAY)
        for gpus in (2**power for power in range(most.bit_length() - 1) if 2**power >= at_peak):
            with suppress(NothingFitsError):
                if (found := self.on_gpus(gpus).for_flops(flops)).days <= _USUAL_DAYS:
                    return found
        return self.on_gpus(most).for_flops(flops)

    def for_days(self, days: float, gpus: int) -> Suggestion:
        """The most compute that the planner expects the template's nodes to get through."""
        flops = gpus * self.device.peak_flops * _FIRST_GUESS_OF_MFU * days * _DAY
        in_time: list[Suggestion] = []
        for _ in range(_ROUNDS):
            found = self.for_flops(float(f"{min(max(flops, FEWEST_FLOPS), MOST_FLOPS):.3g}"))
            in_time += [found] * (found.days <= days)
            if _CLOSE_ENOUGH <= found.days / days <= 1:
                break
            flops = found.flops * days / found.days * (1 + _CLOSE_ENOUGH) / 2
        if not in_time:
            raise InputError(f"--days: found no run that ends within {days:g}; give --flops")
        return max(in_time, key=lambda each: each.flops)

    def on_gpus(self, gpus: int) -> Adviser:
        return replace(self, template=with_gpus(self.template, gpus, GPUS_PER_NODE))


def with_gpus(template: Template, gpus: int, on_a_node: int) -> Template:
    on_a_node = min(gpus, on_a_node)
    if gpus % on_a_node:
        raise InputError(f"--gpus: {gpus} is not a whole number of nodes with {on_a_node} each")
    return template.changed({"spec.nodes": {"count": gpus // on_a_node, "gpusPerNode": on_a_node}})
