"""The checks of single fields in CEL. crd_rules.py has those that compare fields."""

from outlast_api.cel import Rule, for_each, formatted, once_written, rule
from outlast_api.data_spec import DataSpec
from outlast_api.job import NO_TOKEN_CACHE, JobSpec
from outlast_api.model_spec import BYTE_TOKENIZER, CheckpointReference, ModelSpec
from outlast_api.quantities import MAX_TOKENS, TOKEN_UNITS, TOKENS_PATTERN
from outlast_api.schema import Record
from outlast_api.training_spec import Schedule, TrainingSpec

# What must hold, the message, and the values for it.
Check = tuple[str, str, *tuple[str, ...]]


_CONTROL = r"[\x00-\x1f]"
_ONE_SLASH = "^[a-z][a-z0-9]+:/([^/]|$)"

PHASE_URI = {
    "pattern": "^/|://",
    "not": {"pattern": f"{_CONTROL}|{_ONE_SLASH}|^(file|local)://([^/]|$)"},
}
"""`_location_checks` as patterns. In CEL, those of all phases would be over the cost budget."""


def _location_checks(uri: str, example: str = "s3://bucket/folder") -> list[Check]:
    """Those of `Location`, and the operator's for a relative path. One speaks at a time."""
    blank = rf"{uri}.matches(r'^[\s\pZ]*$')"
    control = f"{uri}.matches(r'{_CONTROL}')"
    one_slash = f"{uri}.matches('{_ONE_SLASH}')"
    local = f"({uri}.startsWith('file://') || {uri}.startsWith('local://'))"
    rooted = " || ".join(f"{uri}.startsWith('{root}')" for root in ("/", "file:///", "local:///"))
    return [
        (f"!{blank}", "should not be blank"),
        (f"!{control} || {blank}", "should not hold a control character"),
        (f"!{one_slash}", "a URI needs two slashes, as in %s://", f"{uri}.find('^[a-z0-9]+')"),
        (
            f"{rooted} || ({uri}.contains('://') && !{local}) || {blank} || {one_slash}",
            "%s is a relative path, which means nothing in a pod; "
            f"give a URI such as {example}, or an absolute path on a volume",
            uri,
        ),
    ]


def _location(keyword: str = "", example: str = "s3://bucket/folder") -> list[Rule]:
    excuse = f"self == '{keyword}' || " if keyword else ""
    checks = _location_checks("self", example)
    return [rule(excuse + holds, "", *complaint) for holds, *complaint in checks]


def _sources(name: str) -> list[Rule]:
    # Comparing every two names would be over the cost budget. A look-up in a map costs 1.
    unique = (
        "!has(item.name) || "
        "[{item.name: 0}].all(own, self.exists_one(other, has(other.name) && other.name in own))"
    )
    twice = formatted("%s is used twice", f"self.filter(item, !({unique}))[0].name")
    return [
        {
            "rule": f"self.all(item, {unique})",
            "messageExpression": twice,
        },
        *(
            for_each(name, holds, f".uri: {message}", *values)
            for holds, message, *values in _location_checks("item.uri")
        ),
    ]


def _tokens() -> list[Rule]:
    """For a string that has the pattern. The schema bounds an integer."""
    other = f"type(self) != string || !self.matches(r'{TOKENS_PATTERN}')"
    # A unit makes as many decimals whole as it has zeros.
    fractions = [f"{{{len(str(size)) - 1},}}[1-9]0*{unit}" for unit, size in TOKEN_UNITS.items()]
    fraction = rf"self.matches(r'\.(\d{'|\\d'.join(fractions)})$')"
    units = ", ".join(f"'{unit}': {size:e}" for unit, size in TOKEN_UNITS.items())
    count = f"double(self.find('[0-9.]+')) * {{{units}}}[self.find('[KMBT]')]"
    return [
        rule(
            f"type(self) != string || !{fraction}",
            "",
            "%s is not a whole number of tokens; is its K, M, B or T missing?",
            "self",
        ),
        rule(f"{other} || self.matches('[1-9]')", "", "should be greater than or equal to 1"),
        rule(
            f"{other} || {count} <= {MAX_TOKENS:e}",
            "",
            f"should be less than or equal to {MAX_TOKENS}",
        ),
    ]


_RULES: dict[tuple[type[Record], str], list[Rule]] = {
    (JobSpec, "output"): [
        *_location(),
        rule(
            "!self.startsWith('memory://')",
            "",
            "%s would vanish with the pods; use s3://bucket/folder",
            "self",
        ),
    ],
    (JobSpec, "tokenCache"): _location(NO_TOKEN_CACHE),
    (ModelSpec, "weights"): _location(example="hf://ORG/NAME"),
    (CheckpointReference, "output"): _location(),
    (ModelSpec, "tokenizer"): _location(BYTE_TOKENIZER),
    (DataSpec, "sources"): _sources("sources"),
    (DataSpec, "validation"): _sources("validation"),
    (TrainingSpec, "tokens"): _tokens(),
    (Schedule, "decayPoints"): [
        rule(
            "self.map(a, a.at).isSorted() && self.all(a, self.exists_one(b, a.at == b.at))",
            "",
            "each point must come after the one before it",
        )
    ],
}


def field_rules(model: type[Record]) -> dict[str, list[Rule]]:
    """By the name of the field."""
    return {
        field: [*map(once_written, rules)]
        for (owner, field), rules in _RULES.items()
        if issubclass(model, owner)
    }
