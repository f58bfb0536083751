"""What a real run leaves in `OUTPUT/logs/`, and what it must not leave anywhere."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from outlast_api.log_lines import LINE_BYTES
from outlast_core import storage
from outlast_core.output.logs import Choice, StoredLogs
from tests.jobs import small_job
from tests.paths import python_path
from tests.runtime.local_run import LocalRun, outlast


def test_a_failed_run_leaves_its_tracebacks_and_no_secret(s3, tmp_path):
    output = f"{s3}/run"
    leaky = {
        "PYTHONPATH": python_path(Path(__file__).parent / "leaky"),
        "HF_TOKEN": "hf_not-a-real-one",
    }
    with LocalRun(tmp_path, job := small_job(output), environment=leaky) as run:
        run.wait_for(lambda: run.log_folder.exists(), "the output to be prepared")
        token = run.head()[0].environ()["OUTLAST_TOKEN"]
        assert run.finish() == 1
        # On Kubernetes these are the pods' logs, and their ends the termination messages.
        printed = {log.name: log.read_text() for log in run.log_folder.glob("*.log")}
        shutil.rmtree(run.log_folder)

    node = outlast("logs", output, "--node", "node-1").stdout
    assert "[attempt 1 rank 0] native print OUTLAST_TOKEN=*** AWS_ACCESS_KEY_ID=***" in node
    assert "[attempt 1 rank 0] Fatal Python error: Segmentation fault" in node
    assert "[attempt 2 rank 0] ERROR RuntimeError: careless error OUTLAST_TOKEN=***" in node
    assert "through Ray OUTLAST_TOKEN=***" in node
    chosen = outlast("logs", output, "--json", "--attempt=2", "--rank=0").stdout.splitlines()
    (error,) = (line for line in map(json.loads, chosen) if line["level"] == "error")
    assert (error["node"], error["attempt"], error["rank"]) == ("node-1", 2, 0)
    assert "Traceback (most recent call last):" in error["message"]
    assert "RuntimeError: careless error" in error["message"]
    records = [json.loads(line) for text in printed.values() for line in text.splitlines()]
    assert {record["job"] for record in records} == {job["metadata"]["name"]}
    head = list(StoredLogs(output, Choice(role="head")).read())
    assert b"".join(line.encode() for line in head).decode() == printed["head.log"]
    notices = [(line.reason, line.attempt, line.suspect) for line in head if line.reason]
    assert {("AttemptStarted", 2, None), ("RankFailed", 1, "node-1")} <= set(notices)
    assert any(line.text.startswith("Failed (TrainingFailed): ") for line in head)
    assert "https://ann:***@store.invalid/a?X-Amz-Signature=***" in run.said.splitlines()[-1]

    files, root = storage.locate(output)
    everything = printed | {"terminal": run.said}
    everything |= {path: files.cat_file(path).decode("latin-1") for path in files.find(root)}
    keys = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    for secret in token, *keys, leaky["HF_TOKEN"], "uri-password", "uri-signature":
        assert [where for where, text in everything.items() if secret in text] == []


def capture(program, output):
    start = "from outlast_runtime.log_capture import LogCapture; logs = LogCapture('head')"
    return subprocess.run(
        [sys.executable, "-c", f"import os, sys; {start}; {program}", output],
        env=os.environ | {"HF_TOKEN": "hf_not-a-real-one"},
        capture_output=True,
        text=True,
        timeout=60,
    )


def messages(done):
    return [json.loads(line)["message"] for line in done.stderr.splitlines()]


def test_a_crash_is_stored_with_what_came_before_and_no_half_of_a_secret(tmp_path):
    done = capture(
        f"print('x' * {LINE_BYTES - 8} + os.environ['HF_TOKEN'] * 10**5); "
        "logs.store_in(sys.argv[1]); os.write(1, b'\\xff'); raise KeyError(os.environ['HF_TOKEN'])",
        tmp_path,
    )
    stored = list(StoredLogs(str(tmp_path)).read())
    assert [line.message for line in stored] == messages(done)
    (crash,) = (line.message for line in stored if line.level == "error")
    long, undecodable = (line.message for line in stored if line.level == "info")
    assert (long[-7:], undecodable) == ("x [cut]", "\N{REPLACEMENT CHARACTER}")
    assert (done.returncode, crash.splitlines()[-1]) == (1, "KeyError: '***'")


def test_a_warning_and_an_error_in_a_thread_are_one_record_each(tmp_path):
    done = capture(
        "import threading, warnings; warnings.warn('old\\n' + os.fsdecode(b'\\xff')); "
        "threading.Thread(target=lambda: 1 / 0).start()",
        tmp_path,
    )
    warning, error = messages(done)
    assert warning.endswith("UserWarning: old\n?")
    assert error.endswith("ZeroDivisionError: division by zero")


def test_a_store_that_hangs_holds_up_neither_prints_nor_the_exit(tmp_path):
    done = capture(
        "import time; from outlast_core import storage; "
        "storage.write = lambda *_: time.sleep(600); "
        "logs.store_in(sys.argv[1]); print(('x' * 999 + '\\n') * 6000, end='the end')",
        tmp_path,
    )
    assert (done.returncode, messages(done)[6000:]) == (0, ["the end"])
