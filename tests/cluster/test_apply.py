"""What the API server takes and refuses, by the CRD alone."""

import json
import random

import pytest

from outlast_api.errors import InputError
from outlast_api.jobfile import load_jobs
from outlast_api.model_spec import PRESETS
from outlast_api.validation import parse_job
from tests.cluster.kubectl import ROOT, CommandError, Namespace
from tests.operator.jobs import job

pytestmark = pytest.mark.cluster

SHAPE = {"layers": 2, "hiddenSize": 96, "heads": 6}
HUB = {"preset": None, "weights": "hf://org/name"}
WRONG_IN_THE_SAME_WORDS = {
    "tp and a preset's heads": {"parallelism": {"tp": 3}},
    "tp and a preset's kvHeads": {"parallelism": {"tp": 4}},
    "tp and the default ffnSize": {
        "model": {"preset": None, "shape": SHAPE},
        "parallelism": {"tp": 3},
    },
    "too many stages": {"parallelism": {"pp": 5}},
    "too few workers": {"parallelism": {"tp": 2, "pp": 2}, "nodes": {"count": 3}},
    "preset and shape": {"model": {"shape": SHAPE}},
    "no model": {"model": {"preset": None}},
    "two lengths": {"training": {"tokens": "2M"}},
    "min above count": {"nodes": {"min": 2}},
    "odd heads": {"model": {"preset": None, "shape": SHAPE | {"heads": 5}}},
    "some weights": {"data": {"sources": [{"uri": "s3://a", "weight": 1}, {"uri": "s3://b"}]}},
    "no interval": {"checkpoint": {"maxInterval": "0m"}},
    "weights and a preset": {"kind": "SFTJob", "model": {"weights": "hf://org/name"}},
    "weights and ropeBase": {"kind": "SFTJob", "model": HUB | {"ropeBase": 500000}},
    "too few workers for weights": {"kind": "DPOJob", "model": HUB, "parallelism": {"tp": 3}},
    "two lengths of DPO": {"kind": "DPOJob", "training": {"epochs": 1}},
    "a mask in SFT": {"kind": "SFTJob", "data": {"maskBetweenDocuments": True}},
    "a textField": {"kind": "SFTJob", "data": {"sources": [{"uri": "s3://a", "textField": "b"}]}},
    "a template in pretraining": {"model": {"chatTemplate": "a"}},
}


@pytest.fixture(scope="module")
def dry_run(chart):
    def apply(resource):
        return json.loads(Namespace("default").apply(resource, "--dry-run=server", "-o", "json"))

    return apply


def test_a_misspelt_field_is_refused(dry_run):
    with pytest.raises(CommandError, match=r'unknown field "spec\.training\.learningRat"'):
        dry_run(job(training={"learningRat": 0.1}))


@pytest.mark.parametrize("case", WRONG_IN_THE_SAME_WORDS)
def test_apply_refuses_in_the_words_of_validate(dry_run, case):
    resource = job(**WRONG_IN_THE_SAME_WORDS[case])
    with pytest.raises(InputError) as local:
        parse_job(resource)
    with pytest.raises(CommandError) as server:
        dry_run(resource)
    field, message = str(local.value).split(": ", 1)
    assert field.partition("[")[0] in str(server.value)
    assert message in str(server.value)
    assert len(str(server.value).splitlines()) == 1


def test_the_server_and_the_models_agree_on_random_layouts(dry_run):
    pick = random.Random(0).choice
    verdicts = []
    for _ in range(40):
        shape = {
            "layers": pick([1, 3]),
            "hiddenSize": pick([96, 288]),
            "heads": pick([4, 6, 12]),
            "kvHeads": pick([None, 2, 3]),
            "ffnSize": pick([None, 99, 192]),
        }
        resource = job(
            model=pick([{"preset": pick(list(PRESETS))}, {"preset": None, "shape": shape}]),
            data={"sequenceLength": pick([64, 96])},
            nodes={"count": pick([2, 8]), pick(["gpusPerNode", "workersPerNode"]): pick([1, 4])},
            parallelism={"tp": pick([None, 2, 3, 8]), "pp": pick([None, 2, 4])},
        )
        verdicts.append(_accepts(parse_job, resource))
        assert _accepts(dry_run, resource) == verdicts[-1], resource
    assert 5 < sum(verdicts) < 35


def _accepts(judge, resource):
    try:
        judge(resource)
    except InputError, CommandError:
        return False
    return True


def test_the_servers_defaults_are_the_models(dry_run):
    links = [link for path in ROOT.glob("examples/*.yaml") for link in load_jobs(path)]
    examples = [link.job.model_dump(mode="json") for link in links]
    examples += [job(kind=kind, model=HUB, training=None) for kind in ("SFTJob", "DPOJob")]
    for resource in [job(), job(training={"steps": None, "tokens": "1.5B"}), *examples]:
        assert parse_job(dry_run(resource)).spec == parse_job(resource).spec


def test_a_name_too_long_for_a_label_is_refused(dry_run):
    with pytest.raises(CommandError, match="at most 63 characters"):
        dry_run(job("n" * 64))


def test_what_defines_the_result_cannot_change(namespace):
    spec = {"nodes": {"count": 3, "min": 2}, "output": "relative, so that it makes no pods"}
    submitted = namespace.submit(job(**spec))
    for field, value in {
        "model": {"ropeBase": 500.5},
        "data": {"sequenceLength": 32},
        "training": {"seed": 1},
        "output": "elsewhere",
    }.items():
        with pytest.raises(CommandError, match=f"spec.{field}: .*cannot change"):
            namespace.apply(job(**spec | {field: value}))
    with pytest.raises(CommandError, match=r"2 is more than count \(1\)"):
        submitted.kubectl("scale", "--replicas=1")
    assert "configured" in namespace.apply(job(**spec, checkpoint={"keep": 5}))
