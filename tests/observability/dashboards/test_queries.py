"""The dashboards' queries, run by promtool on series scraped once a minute."""

import json
import subprocess

import pytest

from tests.observability.dashboards.queries import queries

NAME = "llm.v2"
JOB = {"job_namespace": "lab", "job_kind": "DPOJob", "job_name": NAME}
TRAINING, RELIABILITY, CLUSTER = "outlast-training", "outlast-reliability", "outlast-cluster"


def selector(labels):
    return "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def series(metric, values, pod="old", **labels):
    name = metric if metric == "ALERTS" else f"outlast_{metric}"
    return {"series": name + selector({**JOB, "pod": pod, **labels}), "values": values}


@pytest.fixture
def promtool(prometheus_tools, tmp_path):
    def run(verb, content):
        (tmp_path / "input.yaml").write_text(json.dumps(content))
        command = [prometheus_tools / "promtool", verb, "rules", tmp_path / "input.yaml"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stdout + done.stderr if done.returncode else ""

    return run


@pytest.fixture
def wrong(promtool):
    """promtool's complaints. An answer is a panel, a minute, and (labels, value) pairs."""

    def check(given, *answers, interval=60):
        found = {each[:2]: each.promql for each in queries(*JOB.values(), interval, 15, 3600)}
        tests = [
            {
                "expr": found[dashboard, title],
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": selector(key), "value": value} for key, value in rows],
            }
            for dashboard, title, minute, rows in answers
        ]
        case = {"interval": "1m", "input_series": given, "promql_expr_test": tests}
        return promtool("test", {"tests": [case]})

    return check


def test_promtool_accepts_every_query(promtool):
    def complaints(texts):
        rules = [{"record": f"query_{at}", "expr": text} for at, text in enumerate(texts)]
        return promtool("check", {"groups": [{"name": "all", "rules": rules}]})

    assert complaints(each.promql for each in queries(*JOB.values())) == ""
    assert "expected type range vector" in complaints(["rate(outlast_step)"])


@pytest.mark.parametrize(
    ("old", "new", "rises", "total"),
    [
        pytest.param("50 60 60 60 stale", "_x2 60 60 70", [10, 0, 0, 10], 70, id="overlap"),
        pytest.param("50 60 stale", "_x8 90", [10, 0, 0, 0, 0, 0, 0, 30], 90, id="gap"),
        pytest.param("50 60 stale", "_x2 58 59 65", [10, 0, 0, 5], 65, id="dip"),
        pytest.param("50 60 stale", "_", [10, 0, 0, 0, 0, 0, 0, 0], 60, id="no new head"),
    ],
)
def test_lost_time_carries_across_heads(wrong, old, new, rises, total):
    given = [
        series("lost_seconds_total", old, cause="node"),
        series("lost_seconds_total", new, "new", cause="node"),
    ]
    bars = [
        (RELIABILITY, "Time lost by cause: {{cause}}", minute, [({"cause": "node"}, rise)])
        for minute, rise in enumerate(rises, 1)
    ]
    assert not wrong(given, *bars, (TRAINING, "Time lost to failures", len(rises), [({}, total)]))
    assert wrong(given, (TRAINING, "Time lost to failures", len(rises), [({}, total + 60)]))


def test_gpu_hours_count_failures_only_and_weigh_each_head_by_its_time(wrong):
    given = [
        series("lost_seconds_total", "1800 1800 1800 stale", cause="node"),
        series("lost_seconds_total", "_x3 1800", "new", cause="node"),
        series("lost_seconds_total", "_x3 1800", "new", cause="head"),
        series("lost_seconds_total", "_x3 999", "new", cause="start"),
        series("gpus", "16 16 16 stale"),
        series("gpus", "_x3 8", "new"),
    ]
    answers = [(each, "GPU-hours lost", 3, [({}, 14)]) for each in (TRAINING, CLUSTER)]
    assert not wrong(given, *answers)


def test_a_spike_shows_when_zoomed_out(wrong):
    given = [series("peak_loss", "2 2 9 2 stale"), series("peak_loss", "_x6 2x30", "new")]
    assert not wrong(given, (TRAINING, "Loss: highest", 30, [({}, 9)]), interval=1800)


def test_a_jobs_name_is_not_a_pattern(wrong):
    given = [series("loss", "2"), series("loss", "7", job_name="llm-v2")]
    assert not wrong(given, (TRAINING, "Loss: training", 0, [({}, 2)]))


def test_interruptions_mark_their_time_and_blame_their_machine(wrong):
    a, b = ({"cause": "node", "machine": name} for name in "ab")
    metric = "interruption_time_seconds"
    given = [
        series(metric, "_ 50 50 stale _x3 400 stale", **a),
        series(metric, "_x3 170x3 stale", **b),
        series(metric, "_x8 400x3", "new", **a),
        series(metric, "_x9 500x2", "new", cause="numerics"),
        series(metric, "_x9 510x2", "new", cause="resize"),
    ]
    assert not wrong(
        given,
        (TRAINING, "annotation: Restarts", 10, [(a, 400_000)]),
        (TRAINING, "annotation: Rollbacks", 10, [({"cause": "numerics"}, 500_000)]),
        (TRAINING, "annotation: Resizes", 10, [({"cause": "resize"}, 510_000)]),
        (TRAINING, "Last node at fault: {{machine}} ({{cause}})", 5, [(b, 170_000)]),
        (RELIABILITY, "Machines at fault: Failures", 10, [(a, 2), (b, 1)]),
    )


def test_the_state_is_the_operators_or_else_the_heads(wrong):
    running = {"phase": "Running", "reason": "Training"}
    recovering = {"phase": "Recovering", "reason": "WaitingForNodes"}
    given = [
        series("state_info", "1 1 stale", **running),
        series("operator_job_info", "_ 1 1", "operator", **recovering),
    ]
    state = "State: {{phase}}: {{reason}}"
    assert not wrong(
        given,
        (TRAINING, state, 0, [(running, 0)]),
        (TRAINING, state, 1, [(recovering, 1)]),
        (CLUSTER, "Jobs running", 1, [({}, 0)]),
        (CLUSTER, "Jobs held up", 1, [({}, 1)]),
        (CLUSTER, "Jobs: State", 2, [(JOB | recovering, 1)]),
        (CLUSTER, "Jobs: Alerts", 2, [(JOB, 0)]),
    )


def test_a_silent_head_and_a_failed_job_do_not_look_well(wrong):
    silent, failed = {"reason": "HeadNotAnswering"}, {"reason": "JobError"}
    given = [
        series("state_info", "1 1 stale", phase="Running", reason="Training"),
        series("operator_job_info", "1 stale", "operator", phase="Running", **silent),
        series("operator_job_failure_time_seconds", "_ 50 50", "operator", **failed),
    ]
    silent, failed = silent | {"phase": "Unknown"}, failed | {"phase": "Failed"}
    state = "State: {{phase}}: {{reason}}"
    assert not wrong(
        given,
        (TRAINING, state, 0, [(silent, 1)]),
        (CLUSTER, "Jobs running", 0, [({}, 0)]),
        (CLUSTER, "Jobs held up", 0, [({}, 1)]),
        (CLUSTER, "Jobs: State", 0, [(JOB | silent, 1)]),
        (TRAINING, state, 1, [(failed, 2)]),
        (CLUSTER, "Jobs running", 1, [({}, 0)]),
        (CLUSTER, "Jobs held up", 2, [({}, 0)]),
        (CLUSTER, "Jobs: State", 2, [(JOB | failed, 1)]),
    )


def test_a_head_without_job_labels_is_no_job(wrong):
    given = [series("loss", "2"), series("loss", "7", **dict.fromkeys(JOB, ""))]
    assert not wrong(given, (CLUSTER, "Jobs: Loss", 0, [(JOB, 2)]))


def test_a_handover_is_a_restart_and_no_failure(wrong):
    handover = {"cause": "handover", "machine": "a"}
    given = [
        series("interruption_time_seconds", "50 50", **handover),
        series("lost_seconds_total", "30 30", cause="handover"),
        series("lost_seconds_total", "0 0", cause="node"),
    ]
    lost = [({"cause": "handover"}, 30), ({"cause": "node"}, 0)]
    assert not wrong(
        given,
        (TRAINING, "annotation: Restarts", 1, [(handover, 50_000)]),
        (TRAINING, "Time lost to failures", 1, [({}, 0)]),
        (RELIABILITY, "Machines at fault: Failures", 1, []),
        (RELIABILITY, "Where time was lost: {{cause}}", 1, lost),
    )


def test_only_outlasts_firing_alerts_show(wrong):
    no_job = dict.fromkeys(JOB, "")
    given = [
        series("ALERTS", "1 stale", alertname="OutlastStalled", alertstate="pending"),
        series("ALERTS", "_ 1", alertname="OutlastStalled", alertstate="firing"),
        series("ALERTS", "_ 1", alertname="OutlastOperatorDown", alertstate="firing", **no_job),
        series("ALERTS", "1 1", alertname="Watchdog", alertstate="firing"),
    ]
    assert not wrong(
        given,
        (TRAINING, "Alerts: {{alertname}}", 0, [({"alertname": "None"}, 0)]),
        (TRAINING, "Alerts: {{alertname}}", 1, [(JOB | {"alertname": "OutlastStalled"}, 1)]),
        (CLUSTER, "Alerts firing", 1, [({}, 2)]),
        (CLUSTER, "Operator: {{is}}", 1, [({"is": "Down"}, 0)]),
    )
