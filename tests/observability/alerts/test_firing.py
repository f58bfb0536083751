"""When each alert fires, and when it must not."""

import pytest

from outlast_observability.alerts.catalogue import ALERTS
from tests.observability.alerts.scenes import (
    assert_alerts,
    during,
    head,
    missing,
    of_no_job,
    operator,
    operator_process,
    run_scenes,
    since,
    switch,
)

TRAINING, STARTING = ("Running", "Training"), ("Recovering", "Starting")
WAITING = "Recovering", "WaitingForNodes"
NODE, HEAD = 'cause="node"', 'cause="head"'
WORKER = 'worker="w",machine="m"'
HANDOVER = 'cause="handover"'
NOW_AND_THEN = 14, 29, 44, 59


def idle(state, start=0, **changes):
    """A head that takes no step, and has none to save."""
    still = {"step": 1000, "checkpoint_step": 1000, "checkpoint_age_seconds": since(-5)}
    still |= {"progress_age_seconds": since(start), "tokens_per_second": 0}
    return head(state, start, **still | changes)


def unsaved(**changes):
    return head(**{"checkpoint_step": 990, "checkpoint_age_seconds": since(0)} | changes)


def gone(*state):
    """The head ends after ten minutes, and the operator then says this."""
    return head(end=10) + operator(switch(TRAINING, 10, state))


def paused(start, end, frozen_loss, loss):
    """It waits for nodes, and the gauge keeps the last step's loss."""
    return head(
        during(start, end, WAITING, TRAINING),
        loss=during(start, end, frozen_loss, loss),
        tokens_per_second=during(start, end, 0, 270_000),
    )


def replaced(counter, old, new):
    """Two heads that overlap."""
    return head(end=32, **{counter: old}) + head(start=30, **{counter: new})


FIRES_AND_QUIET = {
    "OutlastJobStalled": (
        {
            "hung": idle(TRAINING),
            "on-cpus": idle(TRAINING, start=55, gpus=0, step_seconds=1),
            "never-forms": idle(("Pending", "Starting"), step_seconds=None),
            "hangs-between-short-waits": idle(lambda now: WAITING if now % 5 == 1 else STARTING),
            "head-gone": gone("Recovering", "Unschedulable"),
            "head-frozen": gone("Running", "HeadNotAnswering"),
            "new-head-without-store": gone("Recovering", "PreparingData"),
        },
        {
            "healthy": head() + operator(),
            "slow-steps-on-cpus": head(gpus=0, step_seconds=600, progress_age_seconds=590),
            "nccl-forms": idle(STARTING, start=46),
            "nccl-forms-after-a-wait": idle(switch(WAITING, 48, STARTING), start=35),
            "tokenising": idle(("Pending", "PreparingData"), progress_age_seconds=None)
            + operator(("Pending", "PreparingData")),
            "exporting": idle(("Running", "Exporting")),
            "suspended": gone("Suspended", "Suspended"),
            "queued": gone("Recovering", "Queued"),
            "finished": head(end=10) + operator(switch(TRAINING, 10, None)),
            "old-head-lingers": idle(TRAINING) + head(start=2),
            "operator-cut-off": head() + operator(("Running", "HeadNotAnswering")),
        },
    ),
    "OutlastJobDiverging": (
        {
            "climbs": head(loss=lambda now: 2 + max(now - 20, 0) / 25),
            "stays-up-under-a-new-head": replaced("loss", 2, 2.6),
            "missed-scrapes": missing(head(loss=switch(2, 20, 3)), 35, 44, 53, 59),
        },
        {
            "learns": head(loss=lambda now: 10 - now / 10),
            "waits-after-an-easy-batch": paused(16, 28, 1.0, lambda now: 1.2 + now % 3 / 5),
            "waits-after-a-spike": paused(20, 33, 9, 2),
            "one-spike": head(loss=during(30, 35, 9, otherwise=2)),
            "noisy": head(loss=lambda now: 1 + now % 3 / 2),
            "easy-first-batch": head(loss=switch(0.5, 1, 2)),
            "name-used-again": head(end=20) + head(start=21, step=lambda now: now, loss=8),
        },
    ),
    "OutlastCheckpointTooOld": (
        {
            "store-down": unsaved(),
            "never-saved": unsaved(checkpoint_step=None),
            "new-head": unsaved(end=55) + unsaved(start=54),
            "gap-between-heads": unsaved(end=50) + unsaved(start=55),
            "missed-scrapes": missing(unsaved(), *NOW_AND_THEN),
        },
        {
            "healthy": head(),
            "hourly": unsaved(checkpoint_max_interval_seconds=3600),
            "nothing-to-save": idle(("Running", "Exporting")),
            "resumed-after-a-day": unsaved(start=50, checkpoint_age_seconds=since(-1440)),
            "resumed-after-a-while": head(end=30, checkpoint_step=lambda now: 950 + now)
            + unsaved(start=55, checkpoint_age_seconds=since(30)),
            "hourly-and-resumed": unsaved(
                checkpoint_max_interval_seconds=3600, checkpoint_age_seconds=since(-1440)
            ),
        },
    ),
    "OutlastJobFailingRepeatedly": (
        {
            "across-heads": replaced(
                "failures_total",
                {NODE: switch(7, 10, 8), HEAD: 0},
                {NODE: switch(8, 40, 9), HEAD: 1},
            )
        },
        {
            "twice": head(failures_total={NODE: lambda now: now // 25}),
            "dips": replaced("failures_total", {NODE: 40, HEAD: 0}, {NODE: 39, HEAD: 1}),
            "name-used-again": head(end=20, failures_total={NODE: 40})
            + head(start=20, failures_total={NODE: 0}),
        },
    ),
    "OutlastJobFailed": (
        {
            "failed": head(end=50)
            + operator(
                switch(TRAINING, 50, None),
                job_failure_time_seconds={'reason="JobError"': switch(None, 50, 3000)},
            )
        },
        {"succeeded": head(end=50) + operator(switch(TRAINING, 50, None))},
    ),
    "OutlastStraggler": (
        {
            "slow": head(node_slowdown_ratio={WORKER: 1.3}),
            "slow-on-cpus": head(gpus=0, node_slowdown_ratio={WORKER: 2.5}),
            "missed-scrapes": missing(head(node_slowdown_ratio={WORKER: 1.3}), *NOW_AND_THEN),
        },
        {
            "a-little": head(node_slowdown_ratio={WORKER: 1.1}),
            "under-the-heads-limit": head(node_slowdown_ratio={WORKER: 1.22}),
            "shared-cpus": head(gpus=0, node_slowdown_ratio={WORKER: 1.5}),
            "dropped-by-the-head": head(node_slowdown_ratio={WORKER: during(20, 44, 3)}),
        },
    ),
    "OutlastThroughputLow": (
        {
            "over-tcp": head(tokens_per_second=60_000),
            "missed-scrapes": missing(head(tokens_per_second=60_000), *NOW_AND_THEN),
        },
        {
            "healthy": head(),
            "on-cpus": head(tokens_per_second=60_000, gpus=0),
            "briefly": head(tokens_per_second=switch(270_000, 45, 60_000)),
            "exporting": idle(("Running", "Exporting")),
        },
    ),
    "OutlastGoodputLow": (
        {
            "across-heads": replaced(
                "lost_seconds_total", {NODE: lambda now: 45 * now}, {NODE: lambda now: 45 * now - 9}
            ),
            "handovers": head(lost_seconds_total={HANDOVER: lambda now: 45 * now}),
        },
        {
            "one-recovery": head(lost_seconds_total={NODE: switch(0, 20, 900)}),
            "slow-start": head(lost_seconds_total={'cause="start"': since(0)}),
            "dips": replaced("lost_seconds_total", {NODE: 90_000}, {NODE: 89_990}),
        },
    ),
    "OutlastWaitingForNodes": (
        {
            "below-min": idle(WAITING) + operator(("Recovering", "NodesFreed")),
            "freed-and-not-scraped": operator(("Recovering", "NodesFreed")),
            "not-scraped": operator(WAITING),
            "without-an-operator": idle(WAITING),
            "no-node-for-the-head": operator(("Pending", "Unschedulable")),
        },
        {
            "autoscaler": idle(WAITING, start=48),
            "queued": idle(WAITING) + operator(("Recovering", "Queued")),
            "waits-for-its-parent": operator(("Pending", "WaitingForParent")),
        },
    ),
    "OutlastJobNotMonitored": (
        {"not-scraped": operator(), "no-longer-scraped": head(end=40) + operator()},
        {
            "missed-scrapes": missing(head(), *NOW_AND_THEN) + operator(),
            "briefly": head(end=48) + operator(),
            "suspended": gone("Suspended", "Suspended"),
        },
    ),
}


@pytest.mark.parametrize("name", FIRES_AND_QUIET)
def test_an_alert_fires_for_the_jobs_in_trouble_and_no_others(name, prometheus_tools, tmp_path):
    assert_alerts(prometheus_tools, tmp_path, name, *FIRES_AND_QUIET[name])


def test_the_operator_is_down_if_it_is_gone_or_gets_nothing_done(prometheus_tools, tmp_path):
    def passes(success):
        return {'result="success"': success, 'result="error"': since(0)}

    fires = {
        "gone": operator_process(end=50),
        "restarts": operator_process(start_time_seconds=lambda now: now // 5),
        "only errors": operator_process(reconciles_total=passes(success=7)),
    }
    quiet = {
        "upgraded": operator_process(end=30) + operator_process("next", 33, start_time_seconds=2),
        "some errors": operator_process(reconciles_total=passes(success=since(0))),
    }
    down = ['{alertname="OutlastOperatorDown"}']
    scenes = [(n, of_no_job(s), down if n in fires else []) for n, s in (fires | quiet).items()]
    run_scenes(prometheus_tools, tmp_path, scenes)


def test_a_long_interval_between_checkpoints_has_its_limit_too(prometheus_tools, tmp_path):
    """Four hours, with a limit of three."""
    hourly = {"checkpoint_max_interval_seconds": 3600, "checkpoint_age_seconds": since(-1440)}
    fires, quiet = {"store-down": unsaved(**hourly)}, {"resumed": unsaved(start=20, **hourly)}
    name = "OutlastCheckpointTooOld"
    assert_alerts(prometheus_tools, tmp_path, name, fires, quiet, minutes_a_sample=4)


def test_heads_without_job_labels_raise_no_alert(prometheus_tools, tmp_path):
    heads = unsaved() + idle(TRAINING, start=25, loss=3)
    run_scenes(prometheus_tools, tmp_path, [("old", of_no_job(heads + operator_process()), [])])


def test_every_alert_is_tested_both_ways():
    assert {alert.name for alert in ALERTS} == {*FIRES_AND_QUIET, "OutlastOperatorDown"}
    assert all(fires and quiet for fires, quiet in FIRES_AND_QUIET.values())
