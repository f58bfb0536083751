"""What SFTJob and DPOJob add to the spec, and files of several jobs."""

import json

import pytest

from outlast_api.errors import InputError
from outlast_api.jobfile import load_job, load_jobs
from tests.api.jobs import resource_with, spec_with

HUB = {"weights": "hf://org/name"}


@pytest.mark.parametrize("kind", ["SFTJob", "DPOJob"])
def test_a_model_data_and_an_output_make_a_fine_tuning_job(kind):
    spec = spec_with("training=null", kind=kind, model=HUB)
    assert (spec.training.schedule.type, spec.recovery.on_loss_spike) == ("cosine", "replay")


def test_tp_need_not_divide_the_length_of_packed_rows():
    changes = "data.sequenceLength=33", "parallelism.tp=2", "nodes.count=2"
    assert spec_with(*changes, kind="SFTJob").parallelism.tp == 2
    with pytest.raises(InputError, match=r"does not divide sequenceLength \(33\)"):
        spec_with(*changes)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("SFTJob", "model.preset=tiny", "model: give exactly one of preset, shape, weights, f"),
        ("SFTJob", "model={fromJob: {name: a}}", "model.fromJob.kind: is required"),
        ("SFTJob", "model={fromJob: {kind: Job, name: a}}", "model.fromJob.kind: should be 'Pre"),
        ("SFTJob", "model.ropeBase=500000", "model.ropeBase: comes with the weights"),
        ("SFTJob", "training.epochs=1", "training: give at most one of tokens, steps and epochs"),
        ("SFTJob", "training.beta=0.1", "training.beta: unknown field"),
        ("SFTJob", "data.maskBetweenDocuments=true", "data.maskBetweenDocuments: only a Pretr"),
        ("SFTJob", "parallelism.tp=3", "parallelism: tp 3 and pp 1 need 3 workers"),
        ("DPOJob", "data.sources[0].textField=a", "data.sources[0].textField: only a Pretrain"),
        ("DPOJob", "training.beta=0", "training.beta: should be greater than 0"),
        ("PretrainJob", "model.chatTemplate=a", "model.chatTemplate: only an SFTJob or a DPOJob"),
    ],
)
def test_a_bad_field_gives_one_line_with_its_path(kind, change, message):
    with pytest.raises(InputError) as error:
        spec_with(change, kind=kind, model=HUB)
    assert str(error.value).startswith(f"spec.{message}")
    assert "\n" not in str(error.value)


def job(kind, name, parent=None):
    model = {"fromJob": dict(zip(("kind", "name"), parent, strict=True))} if parent else HUB
    return resource_with(kind=kind, model=model, output=name) | {"metadata": {"name": name}}


BASE = job("PretrainJob", "base")
CHAT = job("SFTJob", "chat", ("PretrainJob", "base"))
DPO = job("DPOJob", "dpo", ("SFTJob", "chat"))


@pytest.fixture
def file_of(tmp_path):
    def write(*resources):
        path = tmp_path / "jobs.yaml"
        path.write_text("\n---\n".join(map(json.dumps, resources)))
        return path

    return write


def test_parents_come_first_however_the_file_lists_them(file_of, tmp_path):
    for resources in [DPO, BASE, CHAT], [{"kind": "List", "items": [CHAT, DPO, BASE]}]:
        links = load_jobs(file_of(*resources))
        assert [link.job.metadata.name for link in links] == ["base", "chat", "dpo"]
        outputs = [None, f"{tmp_path}/base", f"{tmp_path}/chat"]
        assert [link.parent_output for link in links] == outputs


def test_an_override_changes_every_job_or_the_one_that_is_picked(file_of):
    path, change = file_of(BASE, CHAT, DPO), ["spec.nodes.count=2"]
    assert [link.job.spec.nodes.count for link in load_jobs(path, change)] == [2, 2, 2]
    for only in "dpo", "DPOJob/dpo":
        (link,) = load_jobs(path, change, only)
        assert [each.spec.nodes.count for each in link.lineage] == [1, 1, 2]


def test_weights_are_a_hub_name_or_start_at_the_files_folder(file_of, tmp_path):
    assert load_job(file_of(BASE)).spec.model.weights == "hf://org/name"
    local = load_job(file_of(BASE), ["spec.model.weights=models/a"])
    assert local.spec.model.weights == f"{tmp_path}/models/a"


@pytest.mark.parametrize(
    ("resources", "options", "message"),
    [
        ([job("SFTJob", "a", ("SFTJob", "a"))], {}, "cycle: SFTJob a -> SFTJob a$"),
        (
            [DPO, CHAT, job("PretrainJob", "base", ("SFTJob", "chat"))],
            {},
            "cycle: SFTJob chat -> PretrainJob base -> SFTJob chat$",
        ),
        ([BASE, CHAT], {"overrides": ["spec.output=x"]}, "base and SFTJob chat both write to"),
        ([BASE, CHAT], {"overrides": ["spec.nodes.count=0"]}, "^PretrainJob/base: spec.nodes"),
        ([BASE, CHAT], {"only": "dpo"}, "expected one of .*: PretrainJob/base, SFTJob/chat$"),
        ([BASE, job("SFTJob", "base")], {"only": "base"}, "PretrainJob/base, SFTJob/base$"),
        ([BASE] * 101, {}, "holds 101 jobs, and the limit is 100"),
    ],
)
def test_a_bad_file_of_jobs_is_refused_with_its_cause(file_of, resources, options, message):
    with pytest.raises(InputError, match=message):
        load_jobs(file_of(*resources), **options)


def test_a_command_that_takes_one_job_asks_which(file_of):
    with pytest.raises(InputError, match=r"2 jobs \(base, chat\); choose one with --job"):
        load_job(file_of(BASE, CHAT))
