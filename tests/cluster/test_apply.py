"""What the API server takes and refuses, by the CRD alone."""

import json
import random
import re
from collections import Counter

import pytest
from kubernetes import client, config

from outlast_api import crd
from outlast_api.chains import link_jobs
from outlast_api.errors import InputError
from outlast_api.job import GROUP, VERSION
from outlast_api.jobfile import load_jobs
from outlast_api.model_spec import PRESETS
from outlast_api.validation import parse_job
from outlast_operator.admission import read_job
from tests.cluster.kubectl import ROOT, CommandError, Namespace
from tests.cluster.mutations import mutants
from tests.operator.jobs import job
from tests.waiting import wait_until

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
    "too many chunks": {"parallelism": {"pp": 2, "interleave": 3}},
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
    "twin sources": {"data": {"sources": [{"name": "en", "uri": "s3://a"}] * 2}},
    "a blank source": {"data": {"validation": [{"uri": "s3://a"}, {"uri": " "}]}},
    "a relative source": {"data": {"sources": [{"uri": "s3://a"}, {"uri": "corpus"}]}},
    "one slash": {"output": "gs:/runs"},
    "a relative output": {"output": "runs/x"},
    "a fraction of a token": {"training": {"steps": None, "tokens": "1.5"}},
    "drops out of order": {
        "training": {"schedule": {"decayPoints": [{"at": at, "factor": 0.1} for at in (0.9, 0.8)]}}
    },
    "an empty phase": {"training": {"phases": [{"fromStep": 2}]}},
    "a phase of DPO": {
        "kind": "DPOJob",
        "training": {"phases": [{"fromStep": 2, "globalBatchSize": 2}]},
    },
    "its own parent": {
        "model": {"preset": None, "fromJob": {"kind": "PretrainJob", "name": "demo"}}
    },
}
# The server drops or rewrites both, so the job that it stores is valid.
ONLY_VALIDATE_REFUSES = {
    "a whole number written as a float": r"should be a valid integer, not \d+\.0$",
    "a null for a list in a pod template": r"^spec\.pods\..*: should be a list$",
}
# Each could only wait for ever or fail on Kubernetes.
ONLY_THE_SERVER_REFUSES = {
    "a parent that cannot exist": "is not the name of a resource",
    "an output in memory": "would vanish with the pods",
}


def validate(resource):
    """What `outlast validate` checks, and that no path is relative."""
    link_jobs([read_job(resource)])


@pytest.fixture(scope="module")
def dry_run(chart):
    """Sends what `kubectl apply --dry-run=server` does, over one connection."""

    def create(resource):
        body = json.loads(json.dumps(resource), parse_float=_as_kubectl_writes)
        where = GROUP, VERSION, "default", crd.plural(resource["kind"])
        try:
            return jobs.create_namespaced_custom_object(
                *where, body, dry_run="All", field_validation="Strict"
            )
        except client.ApiException as error:
            if error.status not in (400, 422):
                raise
            raise CommandError(json.loads(error.body)["message"]) from None

    with config.new_client_from_config() as connection:
        jobs = client.CustomObjectsApi(connection)
        yield create


def _as_kubectl_writes(text):
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1e21 else number


def test_a_misspelt_field_is_refused(chart):
    with pytest.raises(CommandError, match=r'unknown field "spec\.training\.learningRat"'):
        Namespace("default").apply(job(training={"learningRat": 0.1}), "--dry-run=server")


@pytest.mark.parametrize("case", WRONG_IN_THE_SAME_WORDS)
def test_apply_refuses_in_the_words_of_validate(chart, case):
    resource = job(**WRONG_IN_THE_SAME_WORDS[case])
    with pytest.raises(InputError) as local:
        validate(resource)
    with pytest.raises(CommandError) as server:
        Namespace("default").apply(resource, "--dry-run=server")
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
        verdicts.append(not _complaint(parse_job, resource))
        assert (not _complaint(dry_run, resource)) == verdicts[-1], resource
    assert 5 < sum(verdicts) < 35


@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 6), marks=pytest.mark.long)])
def test_the_server_and_validate_differ_only_in_known_ways(dry_run, seeds):
    seen = Counter()
    for resource in (each for seed in seeds for each in mutants(random.Random(seed), rounds=30)):
        local, server = _complaint(validate, resource), _complaint(dry_run, resource)
        seen[bool(local), bool(server)] += 1
        if bool(local) != bool(server):
            known = ONLY_VALIDATE_REFUSES if local else ONLY_THE_SERVER_REFUSES
            for line in (local or server).splitlines():
                assert re.search("|".join(known.values()), line), resource
            if local:
                validate(dry_run(resource))
    assert min(seen[True, True], seen[False, False]) > 200


def _complaint(judge, resource):
    try:
        judge(resource)
    except (InputError, CommandError) as error:
        return str(error)
    return ""


def test_the_longest_lists_are_within_the_cost_budget(dry_run):
    sources = [{"name": f"{n:040}", "uri": f"s3://a/{n:0150}"} for n in range(256)]
    dry_run(job(data={"sources": sources, "validation": sources}))
    with pytest.raises(CommandError, match="0254 is used twice"):
        dry_run(job(data={"sources": [*sources[:-1], sources[-2]]}))


def test_the_servers_defaults_are_the_models(dry_run):
    links = [link for path in ROOT.glob("examples/*.yaml") for link in load_jobs(path)]
    examples = [link.job.model_dump(mode="json") for link in links]
    examples += [job(kind=kind, model=HUB, training=None) for kind in ("SFTJob", "DPOJob")]
    for resource in [job(), job(training={"steps": None, "tokens": "1.5B"}), *examples]:
        assert parse_job(dry_run(resource)).spec == parse_job(resource).spec


@pytest.mark.parametrize("length", [64, 253])
def test_a_name_too_long_for_a_label_is_refused(dry_run, length):
    with pytest.raises(CommandError, match="at most 63 characters"):
        dry_run(job("n" * length))


def test_what_defines_the_result_cannot_change(namespace):
    spec = {"nodes": {"count": 3, "min": 2}, "output": "/tmp/vanishing, so that it makes no pods"}
    submitted = namespace.submit(job(**spec))
    for field, value in {
        "model": {"ropeBase": 500.5},
        "data": {"sequenceLength": 32},
        "training": {"seed": 1},
        "output": "s3://elsewhere",
    }.items():
        with pytest.raises(CommandError, match=f"spec.{field}: .*cannot change"):
            namespace.apply(job(**spec | {field: value}))
    with pytest.raises(CommandError, match=r"2 is more than count \(1\)"):
        submitted.kubectl("scale", "--replicas=1")
    assert "configured" in namespace.apply(job(**spec, checkpoint={"keep": 5}))


def test_a_job_stored_before_a_rule_can_still_be_reported_on_and_deleted(namespace):
    """On a copy of the definition, so that the chart's stays as it is."""
    group = f"{namespace.name}.example.com"
    strict = json.loads(json.dumps(crd.definition("PretrainJob")).replace(GROUP, group))
    strict["spec"]["names"] = {"kind": "OldJob", "plural": "pretrainjobs"}
    lenient = json.loads(json.dumps(strict))
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    lenient["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = anything
    wrong = job(
        model={"preset": None, "fromJob": {"kind": "OldJob", "name": "demo"}, "tokenizer": "a"},
        data={"sources": [{"name": "en", "uri": "s3:/a"}] * 2},
        training={"steps": None, "tokens": "1.5"},
        output="relative",
    )
    wrong["spec"]["pods"] = {"head": {"spec": {"containers": [{"image": "nameless"}]}}}
    wrong |= {"apiVersion": f"{group}/{VERSION}", "kind": "OldJob"}
    stored, another = f"pretrainjobs.{group}/demo", wrong | {"metadata": {"name": "another"}}

    namespace.apply(lenient)
    try:
        wait_until(lambda: not _complaint(namespace.apply, wrong), "the definition to be served")
        namespace.apply(strict)
        wait_until(
            lambda: _complaint(lambda new: namespace.apply(new, "--dry-run=server"), another),
            "the rules to apply",
        )
        patch = "patch", stored, "--type=merge", "-o", "json", "-p"
        failed = namespace.kubectl(*patch, '{"status":{"phase":"Failed"}}', "--subresource=status")
        assert json.loads(failed)["status"]["phase"] == "Failed"
        namespace.kubectl(*patch, '{"spec":{"suspend":true}}')
        # As the garbage collector does in a deletion in the foreground.
        namespace.kubectl(*patch, '{"metadata":{"finalizers":["example.com/held"]}}')
        namespace.kubectl("delete", stored, "--wait=false")
        namespace.kubectl(*patch, '{"metadata":{"finalizers":[]}}')
        assert not namespace.list(f"pretrainjobs.{group}")
    finally:
        namespace.kubectl("delete", "crd", strict["metadata"]["name"])
