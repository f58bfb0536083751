"""The client against an API server that misbehaves. tests/cluster has it against a real one."""

import json
import sys

import pytest

from outlast import Client, InputError, watching
from outlast.main import main
from outlast_api.log_lines import LogLine
from tests.cli.scripted_api import BREAK, ScriptedApi, events, listing, pods, refusal, stored
from tests.operator.jobs import job

RUNNING = stored("Running", reason="Training")
FAILED = stored("Failed", reason="TrainingFailed", message="the loss is nan")


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_PAUSE_SECONDS", 0.01)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with ScriptedApi(tmp_path) as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        yield server


@pytest.fixture
def outlast(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["outlast", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


def test_follow_outlasts_a_restart_and_skips_a_status_from_before_a_retry(api):
    retried = stored("Failed", generation=2)
    step_1, step_2 = (stored("Running", 2, 2, step=step) for step in (1, 2))
    api.answers = [
        *[listing(retried)] * 2,
        events(step_1),
        BREAK,
        *map(refusal, (503, 403, 404)),
        listing(step_1),
        events({"code": 410}, kind="ERROR"),
        listing(step_2),
        events(stored("Succeeded", 2, 2, step=3)),
    ]
    seen = [(status.phase, status.step) for status in Client().follow("pretrainjobs/demo", 30)]
    assert seen == [("Running", 1), ("Running", 2), ("Succeeded", 3)]
    assert all("/namespaces/team/pretrainjobs?" in path for path in api.paths)


@pytest.mark.parametrize(
    ("options", "answers", "status", "said"),
    [
        ([], [listing(RUNNING), events(stored("Succeeded"), kind="DELETED")], 0, "is Succeeded"),
        (["--for=running"], [listing(stored("Succeeded"))], 0, "is Succeeded"),
        (["--for=Suspended"], [listing(stored("Succeeded"))], 1, "is Succeeded"),
        ([], [listing(RUNNING), events(FAILED)], 1, "Failed (TrainingFailed): the loss is nan"),
        ([], [listing(RUNNING), refusal(403, "cannot watch")], 2, "cannot watch"),
        (["--timeout=soon"], [], 2, "--timeout: expected a duration"),
        (["--timeout=0s"], [listing(RUNNING)], 3, "is Running (Training)"),
        (["--timeout=0s"], [listing(stored("Failed", 2))], 3, "has not yet seen"),
        (["--timeout=50ms"], [BREAK], 3, "cannot reach"),
        ([], [listing(RUNNING), events(RUNNING, kind="DELETED")], 4, "was deleted"),
        ([], [BREAK, listing(stored("Succeeded", uid="another"))], 4, "was deleted"),
    ],
)
def test_wait_exits_with_what_happened(api, outlast, options, answers, status, said):
    api.answers = [listing(RUNNING), *answers]
    code, text = outlast("wait", "PretrainJob/demo", *options)
    assert code == status
    assert said in text


@pytest.mark.parametrize(
    ("arguments", "answers", "status", "said"),
    [
        ("status --kubeconfig /nonexistent", [], 2, "there is no kubeconfig at /nonexistent"),
        (f"status --kubeconfig {__file__}", [], 2, "cannot use the kubeconfig"),
        ("status --context other", [], 2, "name other"),
        ("status -n ../x", [], 2, "namespace: expected lowercase"),
        ("status Pod/demo", [], 2, "expected NAME or KIND/NAME"),
        ("status", [refusal(401)], 2, "does not accept your credentials"),
        ("status", [refusal(404)], 2, "install its chart"),
        ("status", [refusal(403, "no kind at all")], 2, "no kind at all"),
        ("status", [listing(), refusal(403)], 0, "No jobs in the namespace team"),
        ("status demo", [listing(), refusal(403, "not this kind")], 2, "not this kind"),
        ("status", [(200, ["a page", "to log in"])], 5, "is not that of a Kubernetes API"),
        ("logs zip://x", [], 1, "zip://x"),
        ("wait demo", [BREAK], 5, "cannot reach http://127.0.0.1"),
        ("logs demo", [listing()], 2, "for a job that is gone, give its output"),
        ("logs /nonexistent", [], 2, "is not a job's output"),
    ],
)
def test_a_mistake_gets_one_line(api, outlast, arguments, answers, status, said):
    api.answers = answers
    code, text = outlast(*arguments.split(maxsplit=2))
    assert (code, text.count("\n")) == (status, 1)
    assert said in text


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_status_shows_no_password(api, outlast, options):
    uri = "sftp://ann:hunter2@host/run"
    event = {"metadata": {"resourceVersion": "1", "creationTimestamp": "2026-01-01T00:00:00Z"}}
    failed = stored("Failed", message=f"cannot use {uri}", parentOutput=uri)
    api.answers = [listing(failed), listing(), listing(event | {"message": uri})]
    code, text = outlast("status", "PretrainJob/demo", *options)
    assert (code, "ann:***@" in text, "hunter2" in text) == (0, True, False)


def test_the_logs_of_pods_are_shown_as_text_and_can_be_chosen(api, outlast):
    failed = LogLine(time=0, node="a", level="error", attempt=2, rank=0, message="one\ntwo")
    log = [b"2026-01-01T00:00:01Z " + failed.encode(), b"2026-01-01T00:00:02Z Killed\n"]

    def logs(*options):
        api.answers = [listing(RUNNING), pods("a"), pods("a"), (200, log)]
        return outlast("logs", "PretrainJob/demo", "--pods", *options)

    label = "a | [attempt 2 rank 0] ERROR"
    assert logs() == (0, f"{label} one\n{label} two\na | Killed\n")
    assert json.loads(logs("--rank=0", "--tail=1", "--json")[1])["message"] == "one\ntwo"
    assert "tailLines" not in api.paths[-1]
    assert logs("--attempt=1") == (0, "")


@pytest.mark.parametrize(
    ("answers", "status", "said"),
    [
        ([refusal(400, "it waits to start")], 2, "can be read; a: it waits to start"),
        ([refusal(500, "no route")], 5, "no pod's log of PretrainJob/demo"),
        ([(200, []), refusal(500, "no route")], 0, "cannot be read: http://127.0.0.1"),
    ],
)
def test_pods_whose_logs_cannot_be_read_are_named(api, outlast, answers, status, said):
    api.answers = [listing(RUNNING), pods("a", "b"), pods("a", "b"), *answers]
    code, text = outlast("logs", "PretrainJob/demo", "--pods")
    assert (code, text.count("\n")) == (status, 1)
    assert said in text


def test_a_wrong_job_never_reaches_the_cluster(api):
    with pytest.raises(InputError, match="did you mean count"):
        Client().submit(job(nodes={"cuont": 2}))
    assert api.paths == []


def test_status_of_a_large_job_shows_the_pod_in_trouble_and_needs_no_right_to_events(api, outlast):
    def pod(number, **status):
        labels = {"training.outlast.dev/role": "worker"}
        created = {"creationTimestamp": "2026-01-01T00:00:00Z"}
        metadata = {"name": f"demo-worker-{number}", "labels": labels} | created
        return {"metadata": metadata, "spec": {}, "status": {"phase": "Running"} | status}

    behind = {
        "type": "SavesBehind",
        "status": "True",
        "reason": "UploadsSlow",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }
    conditions = [behind, behind | {"type": "PodsReady", "reason": "PodsReady"}]
    large = stored("Running", step=250, steps=1000, timeLeft="3h", conditions=conditions)
    large["spec"]["output"] = "sftp://ann:password@host/run"
    pulling = [{"state": {"waiting": {"reason": "ErrImagePull", "message": "no such tag"}}}]
    pods = [*map(pod, range(63)), pod(63, containerStatuses=pulling)]
    api.answers = [listing(large), listing(*pods), refusal(403)] * 2

    code, text = outlast("status", "PretrainJob/demo")
    text = " ".join(text.split())
    assert code == 0
    for expected in (
        "Step 250 of 1,000 (25%), 3h left",
        "Output sftp://ann:***@host/run",
        "Conditions SavesBehind=True",
        "UploadsSlow Pods demo-worker-63 ErrImagePull",
        "and 54 more Running Events You may not list them.",
    ):
        assert expected in text
    shown = json.loads(outlast("status", "PretrainJob/demo", "--json")[1])
    assert (shown["status"]["step"], len(shown["pods"]), shown["events"]) == (250, 64, None)
