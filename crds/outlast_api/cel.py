"""Builds the rules of a CRD, in the CEL that Kubernetes 1.30 takes."""

from typing import Any

Rule = dict[str, Any]


def rule(holds: str, field: str, message: str, *values: str) -> Rule:
    """`message` has a %d or a %s for each of the CEL expressions in `values`."""
    made = {"rule": holds, "fieldPath": f".{field}"} if field else {"rule": holds}
    if values:
        return made | {"messageExpression": formatted(message, *values)}
    return made | {"message": message}


def formatted(message: str, *values: str) -> str:
    return f"'{message}'.format([{', '.join(values)}])"


def once_written(made: Rule, unchanged: str = "self == oldSelf.value()") -> Rule:
    """Spares a job that was stored before the rule existed.

    Until 1.33 Kubernetes checks every rule on a write of the status too, changed or not, so the
    operator could not even say what is wrong with such a job.
    """
    holds = f"(oldSelf.hasValue() && {unchanged}) || {made['rule']}"
    return made | {"rule": holds, "optionalOldSelf": True}


def for_each(name: str, holds: str, message: str, *values: str) -> Rule:
    """A rule for the list `name`, about each `item`. The message names the first wrong one.

    It is on the list because a rule on an item cannot see the stored job.
    """
    first_wrong = f"self.map(item, {holds}).indexOf(false)"
    text = formatted(f"{name}[%d]{message}", "i", *(v.replace("item.", "self[i].") for v in values))
    return {
        "rule": f"self.all(item, {holds})",
        "messageExpression": f"[{first_wrong}].map(i, {text})[0]",
    }
