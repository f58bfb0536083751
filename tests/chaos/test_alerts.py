"""The shipped rules in a real Prometheus, on a real run whose store fails and whose rank hangs."""

import re
import time

import pytest

from outlast_observability.alerts.rules import RULES_FILE
from outlast_observability.alerts.states import OVERDUE, UNSAVED
from tests.chaos.rigged_run import RiggedRun
from tests.chaos.s3_proxy import S3Proxy
from tests.jobs import small_job
from tests.prometheus import Prometheus, static_target


def job_alerts(prometheus, state="firing"):
    """`outlast run` has no operator."""
    return prometheus.alerts(state).keys() - {"OutlastOperatorDown"}


@pytest.mark.long
def test_a_lost_store_and_a_hang_raise_their_alerts(s3, s3_server, prometheus_tools, tmp_path):
    job = small_job(f"{s3}/run", 1000, checkpoint={"maxInterval": "5s"})
    with S3Proxy(s3_server) as proxy, RiggedRun(tmp_path, job, proxy.environment) as run:
        run.wait_for(run.stored_step, "a checkpoint")
        target = static_target(re.search(r"metrics at http://([^/]+)", run.said)[1])
        with Prometheus(prometheus_tools, tmp_path / "prom", [target], [RULES_FILE]) as prometheus:
            run.wait_for(lambda: prometheus.query(UNSAVED.name), "the rules to see the job")
            assert not prometheus.query(OVERDUE.name)
            assert not job_alerts(prometheus) | job_alerts(prometheus, "pending")

            proxy.mood = "down"
            run.advance(3)
            # The head ends a hang by itself, so its next two attempts must hang too.
            run.board.arm("forward", "hang")
            for moment in "form", "load":
                run.board.arm(moment, formed_after=time.time())
            for name in "OutlastCheckpointTooOld", "OutlastJobStalled":
                alert = run.wait_for(lambda name=name: prometheus.alerts().get(name), name)
                assert "PretrainJob test " in alert["annotations"]["summary"]
            assert job_alerts(prometheus) == {"OutlastCheckpointTooOld", "OutlastJobStalled"}

            proxy.mood = "well"
            run.sprung("load")
            run.board.release("load")
            run.wait_for(lambda: not job_alerts(prometheus), "both alerts to end")
            assert {rule["health"] for rule in prometheus.rules()} == {"ok"}
        run.process.terminate()
        run.finish()
