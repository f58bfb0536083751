"""`python -m outlast_observability.alerts` writes the rules file, in a checkout."""

from outlast_observability.alerts.catalogue import RULES
from outlast_observability.alerts.rules import RULES_FILE, render

RULES_FILE.write_text(render(RULES))
