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


def test_a_folder_with_someone_elses_model_is_left_alone(tmp_path):
    (tmp_path / "output" / "model").mkdir(parents=True)
    (tmp_path / "output" / "model" / "config.json").write_text("precious")
    before = stored_files(tmp_path / "output")
    assert "already holds model/" in refusal(tmp_path, small_job(tmp_path / "output"))
    assert stored_files(tmp_path / "output") == before


def test_history_of_something_else_is_an_error(tmp_path):
    done = outlast("history", tmp_path)
    assert done.returncode == 2
    assert "is not a job's output" in done.stderr
