"""Bad input stops `outlast run` before training, with one message, and touches nothing stored."""

import shutil

import pytest

from tests.jobs import small_job, stored_files, write_job
from tests.runtime.local_run import outlast


def refusal(folder, job, *overrides):
    done = outlast("run", write_job(folder, job), *(f"--set={item}" for item in overrides))
    assert done.returncode == 2, done.stderr
    assert "AttemptStarted" not in done.stdout
    (message,) = done.stderr.splitlines()
    return message


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("spec.training.learningRte=1", "spec.training.learningRte: unknown field; did you mean"),
        ("spec.parallelism.tp=3", "spec.parallelism.tp: 3 does not divide heads (4)"),
        ("spec.data.sources[0].uri=missing", "spec.data.sources[0].uri"),
        ("spec.data.sources[0].uri=empty.txt", "spec.data.sources[0].uri"),
        ("spec.data.sources[0].uri=bad.jsonl", "bad.jsonl, line 2"),
        ("spec.output=empty.txt/output", "spec.output: cannot"),
        ("spec.nodes.gpusPerNode=128", "the job needs 128 GPUs"),
        ("spec.nodes.count=1000", "workers that `outlast run` starts"),
    ],
)
def test_a_mistake_is_named(tmp_path, override, expected):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": broken}\n')
    assert expected in refusal(tmp_path, small_job(tmp_path / "output"), override)
    assert not (tmp_path / "output" / "log").exists()


def test_a_missing_bucket_is_named(s3, tmp_path):
    assert f"cannot write to {s3}-absent/run" in refusal(tmp_path, small_job(f"{s3}-absent/run"))


def test_wrong_credentials_are_named(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-password")
    message = refusal(tmp_path, small_job(f"{s3}/run"))
    assert message.startswith("error: spec.output")
    assert "signature" in message.lower()


def test_an_output_that_holds_another_job_is_left_alone(finished_output, tmp_path):
    output = shutil.copytree(finished_output, tmp_path / "output")
    before = stored_files(output)
    message = refusal(tmp_path, small_job(output), "spec.training.seed=1")
    assert "holds another job" in message
    assert "spec.training.seed" in message
    assert stored_files(output) == before


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("model/config.json", "already holds model/"),
        ("tokenizer/tokenizer.json", "already holds tokenizer.json"),
        ("model", "model is a file"),
    ],
)
def test_someone_elses_files_in_the_output_are_left_alone(tmp_path, file, expected):
    output = tmp_path / "output"
    (output / file).parent.mkdir(parents=True)
    (output / file).write_text("precious")
    assert expected in refusal(tmp_path, small_job(output))
    assert stored_files(output) == {output / file: b"precious"}


@pytest.mark.parametrize("pattern", ["tokenizer/tokenizer.json", "tokens/*.json", "tokens/*.bin"])
def test_a_damaged_file_of_the_jobs_own_is_named(tmp_path, pattern):
    job = small_job(tmp_path / "output")
    assert outlast("prepare", write_job(tmp_path, job)).returncode == 0
    damaged = next((tmp_path / "output").glob(pattern))
    damaged.write_bytes(b"")
    assert f"{damaged} has changed" in refusal(tmp_path, job)


@pytest.mark.parametrize(("uri", "expected"), [(".", "not a job's output"), ("nope://x", "nope")])
def test_history_of_something_else_is_an_error(uri, expected):
    done = outlast("history", uri)
    assert done.returncode == 2
    assert expected in done.stderr
