import re
from pathlib import Path

from outlast_api.job import PretrainSpec
from outlast_api.reference import render


def test_the_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "reference.md"
    fix = "run: python -m outlast_api.reference > docs/reference.md"
    assert page.read_text(encoding="utf-8") == render(), fix


def test_every_field_is_listed_with_a_description():
    schema, page = PretrainSpec.model_json_schema(), render()
    for section in [schema, *schema["$defs"].values()]:
        for name in section.get("properties", {}):
            assert re.search(rf"^\| `{name}` \|.*[^ |] \|$", page, re.MULTILINE), name
