"""Which edits of `spec.training` the API server refuses. The job's head judges the rest."""

from outlast_api.cel import Rule, rule

_STEP = "oldSelf.?status.?step.orValue(0)"
_UNCHANGED = "self.spec.training == oldSelf.spec.training"
# A rewind does not show in the status until the job runs again.
_SUSPENDED = "oldSelf.spec.?suspend.orValue(false)"
_WAYS_OUT = (
    "To go back first, run `outlast rewind %s --step N --hold`. To keep this run, branch with "
    "model.fromCheckpoint in a new job"
)


def _same(new: str, old: str, field: str) -> str:
    """To compare two optionals would be over the cost budget."""
    new, old = f"{new}.{field}", f"{old}.{field}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"


def fixed_settings(*more: str) -> list[Rule]:
    """On `spec.training`."""
    fields = ["seed", "precision", "optimizer", *more]
    same = " && ".join(f"self.{field} == oldSelf.{field}" for field in fields)
    fixed = f"{', '.join(fields[:-1])} and {fields[-1]} cannot change once the job exists"
    return [rule(same, "", f"{fixed}; make a new job, with a new output")]


def _fixed_once_given(field: str) -> Rule:
    """A default may be written out. If the head refuses the value, it must be free to change."""
    new, old = "self.spec.training", "oldSelf.spec.training"
    return rule(
        f"!has({old}.{field}) || {_SUSPENDED} || {_same(new, old, field)}",
        f"spec.training.{field}",
        "cannot change once the job exists; give the new value in a phase",
    )


def _past_phases(side: str) -> str:
    phases = f"{side}.spec.training.phases"
    return f"(has({phases}) ? {phases}.filter(p, p.fromStep <= {_STEP}) : [])"


def _keeps_the_past(holds: str, field: str, what: str) -> Rule:
    message = f"{what}, and the job has reached step %d. {_WAYS_OUT}"
    holds = f"{_UNCHANGED} || {_SUSPENDED} || {holds}"
    return rule(holds, field, message, _STEP, "self.metadata.name")


def _length_rule() -> Rule:
    """Only where the rate has surely begun to fall."""
    old = "oldSelf.spec.training"
    same = (_same("self.spec.training", old, key) for key in ("tokens", "steps", "epochs"))
    cosine = (
        f"{old}.schedule.type == 'cosine' && {_STEP} > {old}.schedule.?warmupSteps.orValue(2000)"
    )
    dropped = (
        f"{old}.schedule.type == 'multiStep' && size({old}.schedule.decayPoints) > 0 "
        f"&& self.spec.training.schedule == {old}.schedule && {_STEP} > 0 "
        f"&& !(has({old}.phases) && {old}.phases.exists(p, has(p.globalBatchSize))) "
        f"&& double({_STEP} - 1) > {old}.schedule.decayPoints[0].at * double(oldSelf.status.steps)"
    )
    holds = f"({' && '.join(same)}) || !(({cosine}) || (has(oldSelf.status.steps) && {dropped}))"
    what = "another length would change the learning rate of steps that are done"
    return _keeps_the_past(f"!has(oldSelf.status) || {holds}", "spec.training", what)


EDIT_RULES = [
    rule(
        f"{_UNCHANGED} || oldSelf.?status.?phase.orValue('') != 'Succeeded'",
        "spec.training",
        "cannot change once the job has succeeded; branch with model.fromCheckpoint in a new job",
    ),
    _keeps_the_past(
        f"{_past_phases('self')} == {_past_phases('oldSelf')}",
        "spec.training.phases",
        "only a phase that starts after the current step may be added, edited or removed",
    ),
    _length_rule(),
    *map(_fixed_once_given, ("learningRate", "globalBatchSize")),
]
"""On the job, since they need its status."""
