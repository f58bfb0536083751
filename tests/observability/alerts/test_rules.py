"""The rules file, and the runbook that goes with it."""

import re
import subprocess
from dataclasses import replace

import pytest

from outlast_observability.alerts.catalogue import ALERTS, RULES, STALLED
from outlast_observability.alerts.rules import RULES_FILE, render
from outlast_observability.alerts.states import NAMED

ROOT = RULES_FILE.parents[2]


def test_the_file_and_the_charts_copy_are_current():
    for file in RULES_FILE, ROOT / "helm/outlast/rules/alerts.yaml":
        assert file.read_text() == render(RULES), "run `make generate`"


def test_promtool_accepts_the_file(prometheus_tools):
    command = [prometheus_tools / "promtool", "check", "rules", "--lint-fatal", RULES_FILE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_misspelt_metric_is_refused():
    with pytest.raises(ValueError, match="outlast_los: no such metric"):
        render([replace(STALLED, expression="outlast_los > outlast_loss")])


def test_rules_read_only_series_that_name_their_job():
    of_a_job = r"(?<![\w:])outlast_(?!operator_(?!job_))\w+(?:{[^}]*})?"
    selectors = [each for rule in RULES for each in re.findall(of_a_job, rule.expression)]
    assert selectors
    assert [each for each in selectors if NAMED not in each] == []


def test_the_runbook_has_an_entry_for_each_alert():
    _, *sections = re.split(r"^## ", (ROOT / "docs/runbook.md").read_text(), flags=re.MULTILINE)
    entries = {text.split()[0]: text for text in sections if text.startswith("Outlast")}
    assert entries.keys() == {alert.name for alert in ALERTS}
    for name, text in entries.items():
        assert re.findall(r"^\*\*(\w+)", text, re.MULTILINE) == ["Means", "Look", "Do"], name
