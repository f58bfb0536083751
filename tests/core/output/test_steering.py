"""Edits, rewinds, pins and pruning, as the log sees them."""

from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_api.training_spec import TrainingPhase
from outlast_core import storage
from outlast_core.output import edits, keeping
from outlast_core.output.checks import check_same_job
from outlast_core.output.entries import SaveRequest
from outlast_core.output.history import read_history
from outlast_core.output.log import CheckpointId, Claim, Creation, Rollback, RunLog, SupersededError
from outlast_core.output.writer import RunWriter
from outlast_core.policy.past import read_past
from outlast_core.policy.spikes import Rollbacks, Trouble
from tests.core.courses import course_of, prepared, sources, spec_of, steps_of
from tests.core.output.runs import LAYOUT, commit, result, save, upload

MULTI_STEP = {"type": "multiStep", "warmupSteps": 0}


@pytest.fixture
def output(tmp_path):
    # Spares the disk's syncs.
    return f"memory://{tmp_path}"


def start(output, keep=9, keep_every=None, edited_at=None, **training):
    """As a head does."""
    spec, log = spec_of(output, **training), RunLog(output)
    check_same_job(log, spec)
    edits.check_edit(log, spec, edited_at)
    if not log.creation:
        log.append(Creation(spec=spec, job=course_of(spec)))
    edits.add_sources(log, prepared(edits.new_sources(log, spec)))
    edits.record_edit(log, spec)
    return RunWriter(log, keep, keep_every)


def train(writer, *saved, loss=1.0):
    attempt = writer.last_attempt + 1
    for last in saved:
        for step in range(writer.log.saved_step + 1, last + 1):
            writer.history.add(result(step, loss), attempt, 1, LAYOUT)
        save(writer, last, attempt)
    return writer


def steps(checkpoints):
    return sorted(checkpoint.step for checkpoint in checkpoints)


def stored(output):
    return steps(map(CheckpointId.parse, storage.names(f"{output}/checkpoints")))


def lower_rate(step):
    return [{"fromStep": step, "learningRate": 1e-5}]


def test_edits_of_the_future_leave_the_course_of_the_final_spec(output):
    train(start(output), 10)
    dropped = {"fromStep": 40, "sources": sources({7: None})}
    train(start(output, phases=[*lower_rate(11), dropped]), 20)
    mixed = {"fromStep": 21, "globalBatchSize": 3, "sources": sources({50: 1, 29: 2})}
    final = {"steps": 120, "phases": [*lower_rate(11), mixed]}
    start(output, **final)
    log = RunLog(output)
    assert steps_of(log.job) == steps_of(course_of(spec_of(output, **final)))
    assert (log.spec, steps(log.checkpoints)) == (spec_of(output, **final), [10, 20])


@pytest.mark.parametrize(
    ("edit", "changed", "kept"),
    [
        ({"phases": lower_rate(90)}, 90, 80),
        ({"phases": [{"fromStep": 80, "skipSteps": 1}]}, 80, 40),
        ({"steps": 200}, 81, 80),
        ({"steps": 85}, 69, 40),
    ],
)
def test_an_edit_of_the_past_is_refused_with_the_ways_out(output, edit, changed, kept):
    train(start(output, schedule=MULTI_STEP), 40, 80, 90)
    entries = storage.names(f"{output}/log")
    with pytest.raises(InputError) as refusal:
        start(output, schedule=MULTI_STEP, **edit)
    assert f"changes step {changed}, and the job in {output} has reached step 90" in str(
        refusal.value
    )
    assert f"outlast rewind {output} --step {kept}\n" in str(refusal.value)
    assert f"{{fromCheckpoint: {{output: {output}, step: {kept}}}}}" in str(refusal.value)
    assert storage.names(f"{output}/log") == entries

    keeping.rewind(RunLog(output), kept)
    assert start(output, schedule=MULTI_STEP, **edit).log.saved_step == kept


def test_a_longer_budget_must_write_out_the_defaults_that_it_would_move(output):
    unset = {"learningRate": None, "globalBatchSize": None, "schedule": {}}
    was = train(start(output, **unset), 40).log.job.training
    pinned = {"learningRate": was.learning_rate, "globalBatchSize": was.global_batch_size}
    with pytest.raises(InputError, match=r"spec.training.(learningRate|globalBatchSize): it would"):
        start(output, steps=10**9, **unset)
    with pytest.raises(InputError, match=r"warmupSteps: it would be 2000, .* Set it to 10;"):
        start(output, steps=10**9, **unset | pinned)
    longer = start(output, steps=10**9, **pinned, schedule={"warmupSteps": 10})
    assert longer.log.job.training.steps == 10**9


def test_a_finished_job_goes_on_only_after_a_rewind(output):
    train(start(output), 100).finish()
    with pytest.raises(InputError, match=r"(?s)has finished.*--step 100"):
        start(output, steps=150)
    keeping.rewind(RunLog(output), 100)
    assert start(output, steps=150).log.job.training.steps == 150


def test_steps_that_overtake_an_edit_are_taken_again(output):
    old = train(start(output), 10)
    spec, log = spec_of(output, phases=lower_rate(15)), RunLog(output)
    edits.check_edit(log, spec)
    train(old, 20)
    assert "going back to step 10" in edits.record_edit(log, spec)
    assert (steps(log.checkpoints), steps(log.set_aside)) == ([10], [20])
    with pytest.raises(SupersededError):
        train(old, 30)
    assert read_past(RunWriter(log, 3), None).first_snapshot_in_force == CheckpointId(2, 0, 0)
    assert read_history(output)[-1]["step"] == 14


def test_an_edit_that_the_cluster_accepted_stands_but_never_costs_the_whole_run(output):
    long = {"steps": 1000, "keep": 1}
    train(start(output, **long), 10, 200, 300, 400)
    with pytest.raises(InputError, match="No checkpoint from before that step is left"):
        start(output, **long, phases=lower_rate(15), edited_at=12)
    with pytest.raises(InputError, match="has reached step 400"):
        start(output, **long, phases=lower_rate(350), edited_at=350)
    log = start(output, **long, phases=lower_rate(351), edited_at=350).log
    assert (steps(log.checkpoints), steps(log.set_aside)) == ([200, 300], [400])


def test_after_a_rewind_every_later_start_is_on_the_rewound_line(output):
    old = train(start(output), 10, 20, 30)
    skips = [TrainingPhase(fromStep=step, skipSteps=2) for step in (5, 31)]
    old.log.append(Rollback(epoch=1, attempt=1, from_step=31, onset=31, tries=2, skipped=skips))
    keeping.rewind(RunLog(output), 10)
    assert read_history(output)[-1]["step"] == 10
    with pytest.raises(SupersededError, match="was rewound to step 10"):
        old.log.catch_up(claimed=True)

    for _ in "crash", "crash again":
        past = read_past(writer := start(output, keep=1), None)
        assert (steps(past.checkpoints), past.highest_step) == ([10], 10)
        assert past.first_snapshot_in_force > CheckpointId(1, 99, 99)
        assert (past.rollback, past.all_skipped) == (None, skips[:1])
    train(writer, 15, 20, loss=2.0).finish()
    assert [row["loss"] for row in read_history(output)] == [1.0] * 10 + [2.0] * 10
    assert stored(output) == [10, 20, 20, 30]
    assert steps(keeping.prune(RunLog(output), 1)) == [10, 20, 30]
    assert storage.names(f"{output}/checkpoints") == [max(writer.log.checkpoints).name]


def roll_back(writer, onset, suspects, tries=9):
    """As a new head would. Returns how many tries it had."""
    past = read_past(writer, None)
    rollbacks = Rollbacks(past.rollback, past.highest_step, past.new_data_steps, past.floors)
    rollbacks.skipped, made = past.all_skipped, 0
    while made < tries and (entry := rollbacks.next(Trouble(onset, suspects, ""), past.epoch, 2)):
        writer.log.append(entry)
        made += 1
    return made


@pytest.mark.parametrize(("onset", "suspects"), [(81, range(80, 89)), (95, range(95, 96))])
def test_no_rollback_voids_the_checkpoint_of_a_rewind(output, onset, suspects):
    train(start(output, steps=300), 80, 200)
    keeping.rewind(RunLog(output), 80)
    writer = start(output, steps=300, phases=lower_rate(81))
    roll_back(writer, onset, suspects)
    assert steps(writer.log.checkpoints) == [80]
    assert [phase.from_step for phase in writer.log.skipped] == [81]
    with pytest.raises(InputError, match=r"step 200 in .* is set aside"):
        keeping.rewind(writer.log, 200)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.booleans(), st.uuids())
def test_a_rewound_job_always_has_a_checkpoint_of_its_own_to_roll_back_to(gaps, prune, name):
    storage.remove(output := f"memory://{name}")
    train(start(output, steps=999), 10, 65, 99)
    keeping.rewind(RunLog(output), 65)
    writer = train(start(output, keep=1, steps=999), *list(accumulate(gaps, initial=65))[1:])
    if prune:
        keeping.prune(RunLog(output), keep=1)
    newest = writer.log.saved_step
    roll_back(writer, newest - 6, range(newest - 7, newest + 2))
    assert writer.log.saved_step >= 65


def test_a_second_rewind_forgets_the_skips_and_the_tries_since_the_first(output):
    train(start(output, steps=999), 80, 90)
    for _ in range(2):
        keeping.rewind(RunLog(output), 80)
        assert roll_back(start(output, steps=999), 78, range(77, 86)) == 4
    keeping.rewind(RunLog(output), 80)
    writer = train(start(output, steps=999), 200)
    roll_back(writer, 210, range(210, 211), tries=1)
    assert writer.log.job.training.batch_at(201) == 201


def test_a_head_that_was_slow_to_prepare_its_edit_yields_to_a_newer_one(output):
    train(start(output), 10)
    slow = RunLog(output)
    spec = spec_of(output, phases=[{"fromStep": 90, "sources": sources({7: None})}])
    edits.check_edit(slow, spec)
    train(start(output, phases=lower_rate(11)), 50)
    edits.add_sources(slow, prepared(edits.new_sources(slow, spec)))
    with pytest.raises(SupersededError):
        edits.record_edit(slow, spec)
    assert steps(RunLog(output).checkpoints) == [10, 50]


def test_the_future_of_a_job_whose_checkpoints_are_all_void_can_be_edited(output):
    writer = train(start(output), 10)
    writer.log.append(Rollback(epoch=1, attempt=1, from_step=5, onset=5, tries=1, skipped=[]))
    assert start(output, phases=lower_rate(90)).log.job.training.peak_rate_at(90) == 1e-5


def test_only_a_kept_step_can_be_gone_back_to_or_pinned(output):
    train(start(output), 10, 20)
    for change in keeping.rewind, keeping.pin:
        with pytest.raises(InputError, match="no checkpoint of step 15; it has steps 10, 20"):
            change(RunLog(output), 15)


def test_a_pin_and_a_commit_that_race_agree(output):
    writer = train(start(output, keep=1), 1)
    keeping.pin(RunLog(output), 1)
    train(writer, 2)
    stale = RunLog(output)
    train(writer, 3)
    with pytest.raises(InputError, match="no checkpoint of step 2"):
        keeping.pin(stale, 2)
    assert stored(output) == [1, 3]
    keeping.pin(stale, 1, pinned=False)
    assert stored(train(writer, 4).log.output) == [4]


moves = st.tuples(
    st.sampled_from(["train", "train", "pin", "rewind", "roll back", "prune"]), st.integers(1, 40)
)


@settings(max_examples=25)
@given(st.lists(moves, max_size=12), st.uuids())
def test_nothing_removes_a_pinned_checkpoint(moves, name):
    output = f"memory://{name}"
    storage.remove(output)
    writer, pinned = train(start(output, keep=1, keep_every=10, steps=10**6), 10), set()
    for move, number in moves:
        log = RunLog(output)
        pinned |= {each for each in log.checkpoints if each.step % 10 == 0}
        chosen = sorted(log.checkpoints)[number % len(log.checkpoints)] if log.checkpoints else None
        if move == "pin" and chosen:
            keeping.pin(log, chosen.step)
            pinned.add(chosen)
        elif move == "rewind" and chosen:
            keeping.rewind(log, chosen.step)
            writer = start(output, keep=1, keep_every=10, steps=10**6)
        elif move == "roll back":
            entry = {"epoch": log.epoch, "attempt": 1, "onset": number, "tries": 1, "skipped": []}
            writer.log.append(Rollback(from_step=number, **entry))
            writer.last_attempt += 1
        elif move == "prune":
            keeping.prune(log, keep=1)
        else:
            commit(writer, upload(writer, log.saved_step + number, writer.last_attempt + 1))
        log.catch_up()
        assert pinned <= {*log.checkpoints, *log.set_aside}
        assert {each.name for each in pinned} <= set(storage.names(f"{output}/checkpoints"))


def test_pruning_a_job_that_goes_on_leaves_it_a_checkpoint_to_roll_back_to(output):
    writer = train(start(output), 10, 50, 60, 90, 100)
    assert steps(keeping.prune(RunLog(output), keep=1)) == [10, 50, 90]
    writer.finish()
    keeping.prune(RunLog(output), keep=1)
    assert stored(output) == [100]


def test_a_head_reads_only_the_requests_since_its_claim(output):
    start(output)
    RunLog(output).append(SaveRequest(step=1))
    head = start(output).log
    RunLog(output).append(SaveRequest(step=2))
    head.catch_up(claimed=True)
    assert head.requests == [SaveRequest(step=2)]


def test_no_note_is_left_for_a_head_that_could_not_read_it(output):
    train(start(output), 10).log.append(Claim(epoch=2))
    with pytest.raises(InputError, match="last run by an older Outlast"):
        keeping.pin(RunLog(output), 10)
