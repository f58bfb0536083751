"""What the scaling commands have in common."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from outlast_api.errors import InputError

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OwnFits = Annotated[
    list[Path] | None,
    typer.Option(
        "--fit",
        metavar="FIT.json",
        help="Use the laws that `outlast scaling fit --json` printed. May be repeated.",
        show_default=False,
    ),
]

# kubectl reads YAML 1.1, in which these are not text.
_LOOKS_TYPED = re.compile(r"y|n|yes|no|on|off|[-+.]?[0-9][0-9a-fx_:.]*", re.IGNORECASE)


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> Any:
        style = '"' if _LOOKS_TYPED.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Representer.add_representer(str, _Representer.represent_text)


def job_file_text(resources: Iterable[dict[str, Any]]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, 100_000
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump_all(list(resources), text)
    return text.getvalue()


def flops_of(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--flops: expected a number such as 1e20, not {text!r:.40}") from None
