"""Files of jobs that start from each other's results, under `outlast run`."""

import math
import shutil

import pytest

from outlast_api.errors import InputError
from outlast_api.validation import parse_job
from outlast_core.output.history import read_history
from outlast_core.output.log import CheckpointId, Commit, Finish, RunLog
from outlast_runtime.preparation import prepare_output
from tests.chain import as_file, assert_chain_has_learnt, chain, store_data
from tests.jobs import stored_files
from tests.runtime.local_run import outlast


@pytest.fixture
def folder(shared, tmp_path):
    store_data(shared, tmp_path)
    return tmp_path


def run(folder, jobs, *options):
    (folder / "jobs.yaml").write_text(as_file(jobs))
    return outlast("run", folder / "jobs.yaml", *options)


def prepare(job, parent_output=None, checkpoint_seen=None, **changes):
    spec = parse_job(job | {"spec": job["spec"] | changes}).spec
    return prepare_output(spec, print, checkpoint_seen, parent_output and str(parent_output))


def test_dpo_starts_from_a_finished_job_and_reports_its_rewards(finished_output, folder):
    dpo = chain(folder, steps=(1, 1, 3))[2]
    done = run(folder, [dpo], "--set", f"spec.model={{weights: {finished_output}}}")
    assert done.returncode == 0, done.stderr
    data = RunLog(str(folder / "dpo")).job.data
    assert f"{data.samples} training samples; {sum(data.dropped.values())} dropped (" in done.stdout
    assert "accuracy" in done.stdout
    header, first, *_ = outlast("history", folder / "dpo").stdout.splitlines()
    assert "margin accuracy" in header
    assert first.split()[1] == f"{math.log(2):.4f}"


def test_a_parent_is_pinned_at_the_first_start(finished_output, folder):
    base, chat, _ = chain(folder)
    parent = shutil.copytree(finished_output, folder / "parent")
    first = prepare(chat, parent).creation
    assert first.job.weights.uri == f"{parent}/model"
    shutil.rmtree(parent)
    assert prepare(chat, parent).creation == prepare(chat).creation == first
    assert prepare(chat, model={"weights": str(parent)}).creation == first

    prepare(base, output=str(parent))
    with pytest.raises(InputError, match="started from another result than PretrainJob base"):
        prepare(chat, parent)


def pretend_to_train(job, finished_output, parent_output=None):
    """Anew, with the model of another run as its result."""
    output = job["spec"]["output"]
    shutil.rmtree(output, ignore_errors=True)
    log = prepare(job, parent_output)
    log.append(Commit(checkpoint=CheckpointId(1, 1, 1), retired=[]))
    shutil.copytree(finished_output / "model", f"{output}/model")
    log.append(Finish())
    return output


def test_a_retrained_ancestor_is_named_but_does_not_stop_a_new_head(finished_output, folder):
    base, *_ = chain(folder)
    child, grandchild = (
        base | {"spec": base["spec"] | {"model": {"fromJob": parent}, "output": f"{folder}/{name}"}}
        for name, parent in [
            ("child", {"kind": "PretrainJob", "name": "base"}),
            ("grandchild", {"kind": "PretrainJob", "name": "child"}),
        ]
    )
    first = pretend_to_train(base, finished_output)
    second = pretend_to_train(child, finished_output, first)
    pretend_to_train(grandchild, finished_output, second)

    (folder / "text.txt").touch()
    pretend_to_train(base, finished_output)
    assert prepare(child, first).finished

    (folder / "text.txt").write_text("other words " * 100)
    pretend_to_train(base, finished_output)
    with pytest.raises(InputError, match=r"PretrainJob base .* differs in its training data\."):
        prepare(child, first)
    assert prepare(child, first, checkpoint_seen=1).finished
    assert prepare(child, model={"weights": first}).finished

    pretend_to_train(child, finished_output, first)
    with pytest.raises(InputError, match=r"differs in its training data, starting weights\."):
        prepare(grandchild, second)
    (folder / "child/log/000000000.json").unlink()
    assert prepare(grandchild, second).finished


def test_a_parent_that_is_missing_unfinished_or_failed_is_named(folder):
    base, chat, dpo = chain(folder)
    missing = run(folder, [base, dpo])
    assert (missing.returncode, missing.stdout) == (2, "")
    assert "spec.model.fromJob: SFTJob chat is missing" in missing.stderr

    with pytest.raises(InputError, match="PretrainJob base has no finished model in"):
        prepare(chat, folder / "base")

    (folder / "text.txt").unlink()
    failed = run(folder, [base, chat, dpo])
    assert failed.returncode == 2
    assert "PretrainJob base failed: spec.data.sources[0]" in failed.stderr
    assert "Not started: SFTJob chat, DPOJob dpo" in failed.stderr


def test_a_published_preset_is_not_fine_tuned_from_random_weights(folder):
    with pytest.raises(InputError, match="weights: hf://deepseek-ai/deepseek-llm-7b-base"):
        prepare(chain(folder)[1], model={"preset": "deepseek-llm-7b"})


@pytest.mark.long
def test_one_file_goes_from_text_to_a_chat_model(folder):
    jobs = chain(folder)
    done = run(folder, jobs[::-1])
    assert done.returncode == 0, done.stderr
    assert_chain_has_learnt(folder, folder)
    assert len(read_history(f"{folder}/dpo")) == jobs[2]["spec"]["training"]["steps"]

    before = stored_files(folder / "dpo")
    assert run(folder, jobs).stdout.count("already complete") == 3
    assert stored_files(folder / "dpo") == before
