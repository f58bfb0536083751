"""The commands that look into a job or change its output, and a branch's first start."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from outlast.main import app
from outlast_api.errors import InputError
from outlast_api.jobfile import load_job
from outlast_core.data.batches import open_batches
from outlast_core.data.changes import check_unchanged
from outlast_core.data.inspection import samples_of_step
from outlast_core.output.edits import record_edit
from outlast_core.output.log import RunLog
from outlast_core.output.writer import RunWriter
from outlast_runtime.preparation import prepare_output
from tests.core.output.runs import save
from tests.corpus.chats import lines
from tests.corpus.jobs import put
from tests.jobs import TEXT, small_job, stored_files, write_job

TOOL = {"uri": "tool.py", "name": "tool", "weight": 2}
MIXED = {"fromStep": 5, "globalBatchSize": 3, "sources": [{"uri": "decoder.py", "weight": 1}, TOOL]}


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def json_lines(*arguments):
    return [json.loads(line) for line in invoke(*arguments, "--json").splitlines()]


def job_file(folder, output="output", model=None, sources=None, **training):
    for name in "decoder.py", "tool.py":
        if not (folder / name).exists():
            shutil.copy(TEXT / name, folder)
    job = small_job(output, 20, tokenCache="none")
    job["spec"]["data"]["sources"] = sources or [{"uri": "decoder.py"}]
    job["spec"]["training"] |= training
    job["spec"]["model"] = model or job["spec"]["model"]
    return write_job(folder, job)


def start(path, *saved):
    spec = load_job(path).spec
    record_edit(log := prepare_output(spec, lambda _: None), spec)
    writer = RunWriter(log, keep=9)
    for step in saved:
        save(writer, step)
    return RunLog(log.output)


def course(log, first=1):
    """Each step's rate and tokens."""
    job = log.job
    return [
        (job.training.learning_rate_at(step), drawn.source, drawn.content[0].tokens.tolist())
        for step in range(first, job.training.steps + 1)
        for drawn in samples_of_step(job, log.output, step)
    ]


def test_a_step_is_previewed_alike_before_and_after_its_sources_are_prepared(tmp_path):
    def previewed():
        path = job_file(tmp_path, phases=[MIXED, {"fromStep": 6, "skipSteps": 2}])
        before = stored_files(tmp_path)
        rows = json_lines("preview", path, "--step", 7)
        assert stored_files(tmp_path) == before
        return [row | {"shard": None} for row in rows]

    unprepared = previewed()
    start(job_file(tmp_path))
    assert previewed() == unprepared
    log = start(tmp_path / "job.yaml")
    assert previewed() == unprepared

    job, sizes = log.job, {"vocab_size": 384, "validation_samples": 1, "global_batch_size": 7}
    batches = open_batches(job.data, log.output, seed=0, changes=job.training.changes(), **sizes)
    trained = batches.training(9, range(3))
    for row, tokens in zip(
        json_lines("preview", tmp_path / "job.yaml", "--step", 7), trained.tokens, strict=True
    ):
        (sequence,), at = row["sequences"], row["offset"]
        assert sequence["tokens"][:-1] == tokens.tolist()
        assert np.fromfile(row["shard"], np.uint16)[at : at + 33].tolist() == sequence["tokens"]
        text = (tmp_path / ("tool.py" if row["source"] == "tool" else "decoder.py")).read_text()
        assert text[at : at + 33] == sequence["text"]
    shown = invoke("preview", tmp_path / "job.yaml", "--step", 7)
    assert shown.startswith("Step 7 of 20: 3 sequences at a learning rate of 0.0002\n")
    assert shown.count(": tool, sample ") == 2
    with pytest.raises(InputError, match="--step 21: the job ends at step 20"):
        invoke("preview", tmp_path / "job.yaml", "--step", 21)


def test_a_phase_brings_new_conversations(tmp_path):
    for name in "old", "new":
        put(tmp_path / f"{name}.jsonl", lines([{"prompt": "Which?", "completion": name}]))
    job = small_job("output", 4, data={"sources": [{"uri": "old.jsonl"}]}) | {"kind": "SFTJob"}
    job["spec"]["training"]["phases"] = [{"fromStep": 3, "sources": [{"uri": "new.jsonl"}]}]
    start(path := write_job(tmp_path, job))
    for step, reply in (2, "old"), (3, "new"):
        assert f"{reply}<|endoftext|>⟧" in invoke("preview", path, "--step", step, "-n", 1)


def test_a_phase_whose_source_is_gone_can_still_be_removed(tmp_path):
    start(job_file(tmp_path, phases=[MIXED]), 2)
    (tmp_path / "tool.py").write_text("changed")
    with pytest.raises(InputError, match=r"phases\[0\].sources\[1\].uri: .* has changed"):
        start(tmp_path / "job.yaml")
    assert len(start(job_file(tmp_path)).job.data.sources) == 1


def test_checkpoints_are_listed_pinned_and_pruned(tmp_path):
    output = start(job_file(tmp_path, schedule={"type": "multiStep"}), 4, 8, 16, 18).output
    assert "is back at step 8" in invoke("rewind", output, "--step", 8)
    rows = json_lines("checkpoints", output, "--pin", 16)
    assert [(r["step"], r["pinned"], r["beforeDecay"], r["setAside"]) for r in rows] == [
        (4, False, False, False),
        (8, False, False, False),
        (16, True, True, True),
        (18, False, True, True),
    ]
    said = invoke("checkpoints", output, "--prune")
    assert said.startswith("Deleted: steps 18\n")
    assert said.endswith("attempt-1  pinned, last before a decay, set aside\n")
    assert len(list((tmp_path / "output/checkpoints").iterdir())) == 3
    assert "steps 16\n" in invoke("checkpoints", output, "--unpin", rows[2]["name"], "--prune")
    with pytest.raises(InputError, match="--pin: expected a step or a checkpoint's name"):
        invoke("checkpoints", output, "--pin", "newest")
    for command in "save", "profile":
        with pytest.raises(InputError, match="is not running"):
            invoke(command, output)


def branch_at(step, **more):
    return {"fromCheckpoint": {"output": "output", "step": step}, **more}


def test_a_branch_has_the_course_of_the_longer_job_and_needs_nothing_of_its_parent(tmp_path):
    later = {"fromStep": 19, "sources": [{"uri": "tool.py"}, {"uri": f"{TEXT}/encoder.py"}]}
    length = {"steps": None, "schedule": {"type": "multiStep", "warmupSteps": 2}}
    longer = length | {"tokens": 6000, "phases": [MIXED, later]}
    start(job_file(tmp_path, **length, tokens=3000, phases=[MIXED]), 12)
    branch = start(job_file(tmp_path, "branch", branch_at(12, tokenizer="bytes"), **longer))
    assert course(branch, 13) == course(start(job_file(tmp_path, "whole", **longer)), 13)

    expected = course(branch)
    shutil.rmtree(tmp_path / "output")
    again = start(job_file(tmp_path, "branch", branch_at(12, tokenizer="bytes"), **longer))
    check_unchanged(again.job.data, again.output)
    assert course(again) == expected
    assert [each.step for each in again.pinned & again.checkpoints.keys()] == [12]


def test_a_branch_with_other_settings_keeps_each_sources_place(tmp_path):
    parent = start(job_file(tmp_path), 4)
    other = {"sources": MIXED["sources"], "globalBatchSize": 3, "learningRate": None}
    branch = start(job_file(tmp_path, "branch", branch_at(4), **other))
    assert course(branch)[:28] == course(parent)[:28]
    assert course(branch) == course(start(job_file(tmp_path, "whole", phases=[MIXED])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": branch_at(5)}, "fromCheckpoint: .* no checkpoint of step 5; it has steps 4"),
        ({"model": branch_at(4, endToken="a")}, "endToken: comes with the checkpoint"),
        ({"seed": 1}, "spec.training.seed: is 1, and the data position"),
        ({"steps": 4}, "ends at step 4, and model.fromCheckpoint starts it after step 4"),
    ],
)
def test_a_wrong_branch_is_refused(tmp_path, change, message):
    start(job_file(tmp_path), 4)
    with pytest.raises(InputError, match=message):
        start(job_file(tmp_path, "branch", **{"model": branch_at(4)} | change))
    assert not stored_files(tmp_path / "branch")


def test_a_branch_from_a_checkpoint_that_is_set_aside_has_the_past_that_led_to_it(tmp_path):
    left = start(job_file(tmp_path, phases=[MIXED]), 4, 8)
    expected, name = course(left), max(left.checkpoints).name
    invoke("rewind", left.output, "--step", 4)
    with pytest.raises(InputError, match=f"set aside.* step: 8, name: {name}}}}}"):
        start(job_file(tmp_path, "branch", branch_at(8)))
    assert (
        course(start(job_file(tmp_path, phases=[{"fromStep": 6, "skipSteps": 1}]), 8)) != expected
    )

    def branch(step, name):
        model = {"fromCheckpoint": {"output": "output", "step": step, "name": name}}
        return start(job_file(tmp_path, "branch", model, phases=[MIXED]))

    with pytest.raises(InputError, match=f"fromCheckpoint.name: {name} is not of step 4"):
        branch(4, name)
    with pytest.raises(InputError, match=r"fromCheckpoint: .* has no checkpoint newest"):
        branch(8, "newest")
    assert course(branch(8, name)) == expected


def planned(path):
    (plan,) = json_lines("plan", path, "--set", "spec.nodes={count: 1, gpusPerNode: 1}")
    return plan


@pytest.mark.parametrize("length", [{"steps": 20}, {"steps": None, "epochs": 3}])
def test_a_plan_holds_the_largest_batch(tmp_path, length):
    sizes = [{"fromStep": 5, "globalBatchSize": 70}, {"fromStep": 7, "globalBatchSize": 3}]
    assert planned(path := job_file(tmp_path, phases=sizes, **length))["globalBatchSize"] == 70
    assert "up to 70 x 32 tokens" in invoke("plan", path)


def test_a_branch_is_planned_for_its_own_steps_with_or_without_its_parent(tmp_path):
    start(job_file(tmp_path, globalBatchSize=5), 12)
    path = job_file(
        tmp_path, "branch", branch_at(12), globalBatchSize=None, steps=None, tokens=3200
    )
    plan = planned(path)
    assert (plan["globalBatchSize"], plan["steps"]) == (5, start(path).job.training.steps)
    assert plan["gpuHours"] == pytest.approx((20 - 12) * plan["stepSeconds"] / 3600, rel=1e-3)
    shutil.rmtree(tmp_path / "output")
    assert planned(path) == plan
