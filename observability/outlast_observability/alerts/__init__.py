"""The alerts. docs/runbook.md has an entry for each."""
