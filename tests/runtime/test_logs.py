"""What a real run leaves in `OUTPUT/logs/`, and what it must not leave anywhere."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from outlast_core import storage
from outlast_core.output.logs import StoredLogs
from outlast_runtime.log_capture import LONGEST_LINE
from tests.jobs import small_job
from tests.runtime.local_run import LocalRun, outlast


def test_a_failed_run_leaves_its_tracebacks_and_no_secret(s3, tmp_path):
    output = f"{s3}/run"
    leaky = {"PYTHONPATH": str(Path(__file__).parent / "leaky"), "HF_TOKEN": "hf_not-a-real-one"}
    with LocalRun(tmp_path, small_job(output), environment=leaky) as run:
        run.wait_for(lambda: run.log_folder.exists(), "the output to be prepared")
        token = run.head()[0].environ()["OUTLAST_TOKEN"]
        assert run.finish() == 1
        # On Kubernetes these are the pods' logs, and their ends the termination messages.
        printed = {log.name: log.read_text() for log in run.log_folder.glob("*.log")}
        shutil.rmtree(run.log_folder)

    node = outlast("logs", output, "--node", "node-1").stdout
    assert "[rank 0] native print OUTLAST_TOKEN=*** AWS_ACCESS_KEY_ID=***" in node
    assert "[rank 0] Fatal Python error: Segmentation fault" in node
    assert "[rank 0] RuntimeError: careless error OUTLAST_TOKEN=***" in node
    assert "through Ray OUTLAST_TOKEN=***" in node
    head = [line.text for line in StoredLogs(output, lambda source: source.role == "head").read()]
    assert head == printed["head.log"].splitlines()
    assert "Failed (TrainingFailed)" in "".join(head)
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


def test_a_crash_is_stored_with_what_came_before_and_no_half_of_a_secret(tmp_path):
    done = capture(
        f"print('x' * {LONGEST_LINE - 8} + os.environ['HF_TOKEN'] * 10**5); "
        "logs.store_in(sys.argv[1]); os.write(1, b'\\xff'); raise KeyError(os.environ['HF_TOKEN'])",
        tmp_path,
    )
    stored = [line.text for line in StoredLogs(str(tmp_path)).read()]
    assert stored == done.stderr.splitlines()
    assert stored[0].endswith("x [cut]")
    assert (done.returncode, stored[-1]) == (1, "KeyError: '***'")


def test_a_store_that_hangs_holds_up_neither_prints_nor_the_exit(tmp_path):
    done = capture(
        "import time; from outlast_core import storage; "
        "storage.write = lambda *_: time.sleep(600); "
        "logs.store_in(sys.argv[1]); print(('x' * 999 + '\\n') * 6000, end='the end')",
        tmp_path,
    )
    assert (done.returncode, done.stderr.splitlines()[6000:]) == (0, ["the end"])
