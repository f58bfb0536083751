"""An hour of a job's metrics, a sample a minute, for `promtool test rules`.

A value is a constant or a function of the minute. With None the series is not there.
"""

import json
import subprocess

from outlast_observability.alerts.rules import RULES_FILE

MINUTES = 60
STEP_SECONDS = 70


def switch(before, minute, after):
    return lambda now: _at(before if now < minute else after, now)


def during(start, end, value, otherwise=None):
    return switch(otherwise, start, switch(value, end, otherwise))


def since(minute):
    """An age in seconds."""
    return lambda now: 60 * (now - minute)


def head(state=("Running", "Training"), start=0, end=MINUTES + 1, **changes):
    """A healthy job with the 67B's steps, but for `changes`. A dict is by labels."""
    metrics = {
        "state_info": _info(state),
        "step": lambda now: 1000 + now,
        "loss": 2.0,
        "gpus": 512,
        "step_seconds": STEP_SECONDS,
        "progress_age_seconds": STEP_SECONDS,
        "tokens_per_second": 270_000,
        "planned_tokens_per_second": 300_000,
        "checkpoint_step": lambda now: 995 + now,
        "checkpoint_age_seconds": 290,
        "checkpoint_max_interval_seconds": 300,
    }
    return _series("outlast_", metrics | changes, f"head-{start}", start, end)


def missing(series, *minutes):
    """The scrapes of these minutes fail."""

    def gapped(values):
        return " ".join("stale" if at in minutes else x for at, x in enumerate(values.split()))

    return [(metric, labels, gapped(values)) for metric, labels, values in series]


def operator(state=("Running", "Training"), **others):
    """What the operator says of the job."""
    return _series("outlast_operator_", {"job_info": _info(state)} | others, "operator")


def operator_process(pod="operator", start=0, end=MINUTES + 1, **changes):
    return _series("outlast_operator_", {"start_time_seconds": 1} | changes, pod, start, end)


def assert_alerts(tools, folder, name, fires, quiet, minutes_a_sample=1):
    """Each of `fires` has the alert at the hour's end, and no job has had any other at any time."""
    jobs = [
        (
            f'{metric}{{{labels}job_namespace="team",job_kind="PretrainJob",job_name="{job}"}}',
            values,
        )
        for job, series in (fires | quiet).items()
        for metric, labels, values in series
    ]
    expected = [f'{{alertname="{name}",job_name="{job}"}}' for job in fires]
    run_scenes(
        tools, folder, [(name, jobs + of_no_job(operator_process()), expected)], minutes_a_sample
    )


def of_no_job(series):
    return [(f"{metric}{{{labels}}}", values) for metric, labels, values in series]


def run_scenes(tools, folder, scenes, minutes_a_sample=1):
    interval = f"{minutes_a_sample}m"
    firing = 'ALERTS{alertstate="firing"}'
    tests = [
        {
            "name": name,
            "interval": interval,
            "input_series": [{"series": key, "values": values} for key, values in series],
            "promql_expr_test": [
                {
                    "expr": f"max by (alertname, job_name) ({alerts})",
                    "eval_time": f"{MINUTES * minutes_a_sample}m",
                    "exp_samples": [{"labels": labels, "value": 1} for labels in expected],
                }
                for alerts in (firing, f"max_over_time({firing}[1d])")
            ],
        }
        for name, series, expected in scenes
    ]
    file = folder / "scenes.yaml"
    whole = {"rule_files": [str(RULES_FILE)], "evaluation_interval": interval, "tests": tests}
    file.write_text(json.dumps(whole))
    done = subprocess.run(
        [tools / "promtool", "test", "rules", file], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def _at(value, minute):
    return value(minute) if callable(value) else value


def _info(state):
    states = {_at(state, minute) for minute in range(MINUTES + 1)} - {None}
    return {
        'phase="{}",reason="{}"'.format(*each): (
            lambda now, each=each: 1 if _at(state, now) == each else None
        )
        for each in states
    }


def _series(prefix, metrics, pod, start=0, end=MINUTES + 1):
    found = []
    for name, given in metrics.items():
        for labels, value in (given if isinstance(given, dict) else {"": given}).items():
            samples = (_at(during(start, end, value), now) for now in range(MINUTES + 1))
            values = " ".join("stale" if each is None else str(each) for each in samples)
            found.append((prefix + name, f'pod="{pod}",{labels and labels + ","}', values))
    return found
