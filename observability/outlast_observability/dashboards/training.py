"""Training health: is this job well, and is it learning?"""

from grafana_foundation_sdk.models.common import BigValueTextMode
from grafana_foundation_sdk.models.dashboard import Dashboard

from outlast_core.policy.health import STRAGGLER_LIMITS
from outlast_observability.dashboards import vitals
from outlast_observability.dashboards.frame import DPO_ROW, TRAINING, job_dashboard
from outlast_observability.dashboards.panels import (
    Panel,
    crowd,
    figure,
    graph,
    stack,
    worse_above,
    worse_below,
)
from outlast_observability.dashboards.promql import JOB, or_named

_NODE = "{{machine}} ({{worker}})"
_PEAK = "The highest line takes in every step, at any zoom."


def dashboard() -> Dashboard:
    rows = {
        "": [*_health(), *vitals.cost(), *_outlook()],
        "Learning": _learning(),
        "Speed": _speed(),
        "Nodes": _nodes(),
        DPO_ROW: _preferences(),
    }
    return job_dashboard(TRAINING, "Whether one job is healthy and learning.", rows)


def _health() -> list[Panel]:
    well, failed = JOB.state("Running", "Succeeded"), JOB.state("Failed")
    return [
        figure(
            "State",
            "The job's phase and its reason. It stays Failed for an hour; a success has none.",
            f"0 * {well} or 2 * {failed} or {JOB.state()}",
            "none",
            worse_above(1, 2),
            label="{{phase}}: {{reason}}",
        ).text_mode(BigValueTextMode.NAME),
        figure(
            "Alerts",
            "Outlast's alerts that fire for this job. Each has an entry in the runbook.",
            or_named(JOB.alerts(), "alertname", "None"),
            "none",
            vitals.ANY_IS_BAD,
            label="{{alertname}}",
        ).text_mode(BigValueTextMode.NAME),
        figure(
            "Since the last step",
            "It climbs while the job recovers, waits for nodes or hangs.",
            JOB.now("progress_age_seconds"),
            "s",
            vitals.PROGRESS_AGE,
        ),
        vitals.checkpoint_age(),
        vitals.goodput(),
        figure(
            "Nodes training",
            "As a share of nodes.count.",
            f"{JOB.now('nodes')} / {JOB.now('wanted_nodes')}",
            "percentunit",
            worse_below(1, 0.5),
        ),
    ]


def _outlook() -> list[Panel]:
    on_gpus, on_cpus = STRAGGLER_LIMITS["gpu"], STRAGGLER_LIMITS["cpu"]
    return [
        figure(
            "Slowest node",
            f"Its time for a token over the median rank's. On GPUs a straggler has {on_gpus}.",
            f"topk(1, {JOB.now('node_slowdown_ratio')})",
            "suffix:x",
            worse_above(on_gpus, on_cpus),
            label="{{machine}}",
        ).decimals(2),
        figure(
            "Time left", "The estimated time until the last step.", JOB.now("seconds_left"), "s"
        ),
    ]


def _learning() -> list[Panel]:
    losses = {
        "training": JOB.now("loss"),
        "highest": JOB.highest("peak_loss"),
        "validation": JOB.now("validation_loss"),
    }
    norms = {"last step": JOB.now("gradient_norm"), "highest": JOB.highest("peak_gradient_norm")}
    return [
        graph("Loss", f"In nats for each target. {_PEAK}", "none", losses).span(12),
        graph("Gradient norm", f"Before clipping. {_PEAK}", "none", norms).span(12).min(0),
        graph(
            "Loss by source",
            "One source that parts from the others points to its data.",
            "none",
            {"{{source}}": JOB.now("source_loss")},
        ).span(6),
        graph(
            "Learning rate", "That of the last step.", "sci", {"rate": JOB.now("learning_rate")}
        ).span(6),
        graph(
            "Steps",
            "The step falls when a recovery or a rollback undoes some.",
            "locale",
            {"finished": JOB.now("step"), "final": JOB.now("final_step")},
        ).span(6),
        graph(
            "Tokens", "Targets trained on so far.", "short", {"tokens": JOB.now("trained_tokens")}
        ).span(6),
    ]


def _speed() -> list[Panel]:
    rates = {
        "measured": JOB.mean("tokens_per_second"),
        "planned": JOB.mean("planned_tokens_per_second"),
    }
    times = {
        "mean": JOB.mean("step_seconds"),
        "highest": JOB.highest("peak_step_seconds"),
        "planned": JOB.now("planned_step_seconds"),
    }
    panels = [
        graph("Tokens a second", "0 between attempts. A CPU plan is nominal.", "short", rates),
        graph(
            "MFU",
            "The model's FLOPs as a share of the devices' peak.",
            "percentunit",
            {"MFU": JOB.mean("mfu_ratio")},
        ),
        graph("Step time", _PEAK, "s", times),
        stack(
            "Step time by phase",
            "On rank 0. A slow node elsewhere shows here as time in passes or reduce.",
            "s",
            {"{{phase}}": JOB.mean("step_phase_seconds")},
        ),
    ]
    return [panel.span(6).min(0) for panel in panels]


def _nodes() -> list[Panel]:
    memory = {
        _NODE: JOB.highest("node_device_memory_bytes"),
        "capacity": JOB.now("device_capacity_bytes"),
    }
    return [
        crowd(
            "Step time by node",
            "Forward passes only, with no wait for other nodes. Pipeline stages may differ.",
            "s",
            {_NODE: JOB.mean("node_step_seconds")},
        ).min(0),
        crowd(
            "Slowdown by node",
            "A node's time for a token over the median rank's. A straggler stands out above 1.",
            "suffix:x",
            {_NODE: JOB.mean("node_slowdown_ratio")},
        ),
        crowd(
            "GPU memory",
            "Reserved by each node's fullest rank. On CPUs, resident memory.",
            "bytes",
            memory,
        ).min(0),
    ]


def _preferences() -> list[Panel]:
    def lines(metric: str) -> dict[str, str]:
        return {"training": JOB.mean(metric), "validation": JOB.now(f"validation_{metric}")}

    return [
        graph(
            "Reward margin",
            "The mean reward of a chosen reply less that of the rejected one.",
            "none",
            lines("reward_margin"),
        ).span(12),
        graph(
            "Reward accuracy",
            "The share of pairs whose chosen reply has the higher reward.",
            "percentunit",
            lines("reward_accuracy"),
        )
        .span(12)
        .min(0)
        .max(1),
    ]
