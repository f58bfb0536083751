"""Prints the field reference: `python -m outlast_api.reference > docs/reference.md`."""

import json
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from outlast_api.job import GROUP, VERSION, DPOSpec, PretrainSpec, SFTSpec
from outlast_api.jobfile import MAX_FILE_BYTES, MAX_JOBS
from outlast_api.model_spec import PRESETS, ModelSpec
from outlast_api.schema import Section
from outlast_api.yaml_input import MAX_VALUES

_INTRODUCTION = f"""\
# Job reference

<!-- Generated: python -m outlast_api.reference > docs/reference.md -->

A job is a YAML or JSON resource with `apiVersion: {GROUP}/{VERSION}`,
a `kind` of `PretrainJob`, `SFTJob` or `DPOJob`, a `metadata.name` and the `spec` below. The tables
give PretrainJob's fields, and [one more](#sftjob-and-dpojob) what differs in the other kinds. An
unknown field is an error, and a null one takes its default. `outlast validate JOB.yaml` checks a
file without reading any data.

A file holds up to {MAX_JOBS} jobs. The `outlast` command ignores other resources in it.
It may be {MAX_FILE_BYTES // 2**20} MiB long and have {MAX_VALUES:,} values.

`--set PATH=VALUE` changes a field from the command line. VALUE is YAML, and a relative path in it
starts at the job file's folder too. It changes every job in the file, unless `--job NAME` or
`--job KIND/NAME` picks one.

| To | Write |
|---|---|
| Change a field | `--set spec.nodes.count=4` |
| Change a list item | `--set 'spec.data.sources[0].uri=corpus'`, or `sources.0.uri` |
| Replace a section or list | `--set 'spec.parallelism={{tp: 2, pp: 2}}'` |
| Remove a field | `--set spec.training.tokens=null --set spec.training.steps=100` |
"""

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render() -> str:
    sections = _sections(PretrainSpec, "spec", {})
    return "\n".join([_INTRODUCTION, *sections, _other_kinds(), _presets()])


def _sections(section: type[Section], path: str, seen: dict[type[Section], str]) -> Iterator[str]:
    """A table for `section`, then one for each section below it that has none yet."""
    rows, below = [], []
    for field in section.model_fields.values():
        if inner := _section_in(field.annotation):
            is_list = _is_list(field.annotation)
            own_path = f"{path}.{field.alias}{'[]' if is_list else ''}"
            if inner not in seen:
                seen[inner] = own_path
                below.append((inner, own_path))
            anchor = "".join(filter(str.isalnum, seen[inner])).lower()
            kind = f"[{'list' if is_list else 'section'}](#{anchor})"
        else:
            kind = _type_of(field)
        rows.append([f"`{field.alias}`", kind, _default(field), field.description or ""])
    yield f"## `{path}`\n\n{_table(['Field', 'Type', 'Default', 'Description'], rows)}"
    for inner, own_path in below:
        yield from _sections(inner, own_path, seen)


def _other_kinds() -> str:
    rows = [
        *_changes(PretrainSpec, SFTSpec, "spec", "both"),
        *_changes(SFTSpec, DPOSpec, "spec", "DPOJob"),
    ]
    table = _table(["Field", "Kinds", "Type", "Default", "Description"], rows)
    return f"## SFTJob and DPOJob\n\n`spec.training` and its length are optional.\n\n{table}"


def _changes(
    base: type[Section], section: type[Section], path: str, kinds: str
) -> Iterator[list[str]]:
    """A row for each field of `section` that `base` lacks, or has with another meaning."""
    for name, field in section.model_fields.items():
        own_path, old = f"{path}.{field.alias}", base.model_fields.get(name)
        inner, old_inner = _section_in(field.annotation), old and _section_in(old.annotation)
        if inner and old_inner:
            yield from _changes(old_inner, inner, own_path, kinds)
        elif not old or (old.default, old.description) != (field.default, field.description):
            description = field.description or ""
            yield [f"`{own_path}`", kinds, _type_of(field), _default(field), description]


def _type_of(field: FieldInfo) -> str:
    return _type(TypeAdapter(field.rebuild_annotation()).json_schema())


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _is_list(annotation: Any) -> bool:
    return get_origin(annotation) is list or any(map(_is_list, get_args(annotation)))


def _type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_type(one) for one in schema["anyOf"] if one.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if schema.get("type") == "array":
        return f"list of {_type(schema['items'])}s"
    bounds = [f"{sign} {schema[key]:,}" for key, sign in _BOUNDS.items() if key in schema]
    return " ".join([schema.get("type", "object"), ", ".join(bounds)]).strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, BaseModel):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, default=BaseModel.model_dump)
    return f"`{text}`"


def _presets() -> str:
    header = ["Preset", "Layers", "Hidden", "Heads", "KV heads", "FFN", "Vocabulary", "Parameters"]
    rows = []
    for name, preset in PRESETS.items():
        model = ModelSpec.model_construct(preset=name).architecture()
        sizes = [model.layers, model.hidden_size, model.heads, model.kv_heads, model.ffn_size]
        parameters = f"{model.parameters:,}"
        if not model.vocab_size:
            parameters += f" + {2 * model.hidden_size:,} × vocabulary"
        defaults = [preset.global_batch_size, preset.learning_rate]
        rows.append(
            [
                f"`{name}`",
                *map(str, [*sizes, model.vocab_size or "the tokenizer's"]),
                parameters,
                *(str(value or "scaling law") for value in defaults),
            ]
        )
    return f"## Presets\n\n{_table([*header, 'Batch', 'Learning rate'], rows)}\n{_SCALING_LAWS}"


_SCALING_LAWS = """\
## Scaling laws

Without a value from the job or its preset, the batch and the learning rate follow DeepSeek LLM
(arXiv 2401.02954, section 3). For L layers of width d, sequences of s tokens and a run of D
tokens, the compute is C = (72·L·d² + 12·L·d·s)·D.

| Default | Law | In small runs |
|---|---|---|
| Tokens in a batch | 0.2920·C^0.3271 | At least 8 sequences, but fewer if the run would otherwise \
have under 100 steps |
| Peak learning rate | 0.3118·C^-0.125 | At most 0.00234, its value at the smallest C fitted, 1e17 |
"""


def _table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return "".join([line(header), "|---" * len(header) + "|\n", *map(line, rows)])


if __name__ == "__main__":
    print(render(), end="")
