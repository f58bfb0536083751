"""Generates the Grafana dashboards. It needs grafana-foundation-sdk, of the `dev` extra."""
