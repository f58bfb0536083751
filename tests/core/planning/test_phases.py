"""What phases do to a run's length and rates, and where two courses part."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_api.validation import parse_job
from outlast_core.planning.course import first_changed_step
from tests.core.courses import LENGTH, course_of, sources, spec_of, steps_of
from tests.jobs import small_job

DOUBLED = [{"fromStep": 21, "globalBatchSize": 20}]


def in_tokens(kind, phases):
    """100 steps of 10, unless a phase says otherwise."""
    schedule = {"type": kind, "warmupSteps": 10}
    length = {"steps": None, "tokens": 1000 * LENGTH, "globalBatchSize": 10}
    return course_of(spec_of(**length, learningRate=1, schedule=schedule, phases=phases)).training


def test_a_phase_sets_the_peak_and_the_schedule_still_scales_it():
    phases = [{"fromStep": 50, "learningRate": 0.5}, {"fromStep": 5, "learningRate": 2}]
    rates = map(in_tokens("multiStep", phases).learning_rate_at, [4, 5, 49, 50, 80, 81, 91])
    assert list(rates) == pytest.approx([0.4, 1, 2, 0.5, 0.5, 0.158, 0.05])


def test_a_length_in_tokens_and_its_decays_follow_the_tokens_through_a_new_batch_size():
    training = in_tokens("multiStep", DOUBLED)
    assert (training.steps, training.decays()) == (60, {50: 0.316, 55: 0.1})
    assert [training.largest_batch_from(step) for step in (1, 21)] == [20, 20]
    assert course_of(spec_of(phases=DOUBLED)).training.steps == 100


def test_a_cosine_has_the_same_rate_at_the_same_token():
    plain, doubled = in_tokens("cosine", []), in_tokens("cosine", DOUBLED)
    same_token = [*range(1, 21), *range(22, 101, 2)]
    rates = [doubled.learning_rate_at(step) for step in range(1, 61)]
    assert rates == [plain.learning_rate_at(step) for step in same_token]


def test_a_phase_moves_no_default():
    unset = {"steps": None, "epochs": 300, "learningRate": None, "globalBatchSize": None}
    phases = [{"fromStep": 9, "globalBatchSize": 99, "sources": sources({10**6: None})}]
    plain, phased = (course_of(spec_of(**unset, schedule={}, phases=p)) for p in ([], phases))
    assert first_changed_step(plain, phased) == 9


steps = st.integers(1, 14)
phase = st.one_of(
    st.fixed_dictionaries({"fromStep": steps, key: values})
    for key, values in {
        "learningRate": st.sampled_from([2e-4, 0.5]),
        "globalBatchSize": st.sampled_from([2, 3, 7]),
        "skipSteps": st.integers(1, 2),
        "sources": st.sampled_from([{50: None}, {61: None}, {50: 1, 61: 2}]).map(sources),
    }.items()
)
sections = {
    "phases": st.lists(phase, max_size=3),
    "schedule": st.fixed_dictionaries(
        {"type": st.sampled_from(["multiStep", "cosine", "constant"]), "warmupSteps": steps}
    ),
    "tokens": st.sampled_from([60 * LENGTH, 90 * LENGTH]),
}


@settings(max_examples=60)
@given(st.fixed_dictionaries(sections), st.fixed_dictionaries({}, optional=sections))
def test_no_step_before_the_first_changed_one_differs(training, edit):
    old, new = (course_of(spec_of(steps=None, **each)) for each in (training, training | edit))
    before, after, step = steps_of(old), steps_of(new), first_changed_step(old, new)
    if step is None:
        assert before == after
    else:
        assert before[: step - 1] == after[: step - 1]
        assert before[step - 1 :] != after[step - 1 :] or old.training.schedule.type == "cosine"


@pytest.mark.parametrize(
    ("kind", "phase", "message"),
    [
        ("PretrainJob", {}, r"phases\[0\]: give at least one of"),
        ("PretrainJob", {"sources": sources({3: 1, 4: None})}, r"sources\[1\].weight: give a"),
        ("SFTJob", {"sources": [{"uri": "a", "textField": "b"}]}, r"\[0\].textField: only a Pre"),
        ("DPOJob", {"globalBatchSize": 4}, r"phases\[0\]: a DPOJob's phases take only"),
        ("DPOJob", {"sources": [{"uri": "a"}]}, r"phases\[0\]: a DPOJob's phases take only"),
    ],
)
def test_a_wrong_phase_is_named(kind, phase, message):
    job = small_job("output") | {"kind": kind}
    job["spec"]["training"]["phases"] = [{"fromStep": 2, **phase}]
    with pytest.raises(InputError, match=message):
        parse_job(job)
