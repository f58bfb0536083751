import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_api.jobfile import MAX_FILE_BYTES, load_job, load_jobs
from outlast_api.overrides import apply_override
from outlast_api.yaml_input import read_documents
from outlast_core.data.listing import list_source
from tests.api.jobs import MINIMAL

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.yaml"))
JOB = """\
apiVersion: training.outlast.dev/v1alpha1
kind: PretrainJob
metadata: {name: test}
spec:
  model: {preset: tiny}
  data:
    sources:
      - uri: corpus
  training: {steps: 10, learningRate: 3e-4}
  output: out
"""
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: keys}\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content=JOB, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(path, overrides)

    return write_and_load


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_every_example_is_valid(path):
    assert load_jobs(path)


@pytest.mark.parametrize(
    "content",
    [
        f"---\n{JOB}---\n",
        f"{SECRET}---\n{JOB}---\n# nothing\n",
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.replace("{steps: 10, ", "{<<: {steps: 10}, "),
        JOB + "  nodes:\n",
        json.dumps(apply_override(MINIMAL, "spec.training.learningRate=3e-4"), indent="\t"),
    ],
    ids=["separators", "secret", "windows", "utf-16", "merge", "empty-section", "json"],
)
def test_other_spellings_are_the_same_job(load, content):
    assert load(content) == load()
    assert load(content).spec.training.learning_rate == 0.0003


def test_json_escapes_of_characters_past_the_first_plane_are_one_character(load, tmp_path):
    job = load(json.dumps(apply_override(MINIMAL, "spec.output=𠮷")))
    assert job.spec.output == str(tmp_path / "𠮷")


def test_a_date_is_text(load, tmp_path):
    assert load(JOB, "spec.output=2025-01-31").spec.output == str(tmp_path / "2025-01-31")


def alias_bomb(template):
    levels = (template.format(n=n, uses=", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "a0: &a0 {x: 1}\n" + "\n".join(levels)


BAD_FILES = {
    "duplicate": (JOB + "  output: again\n", r'line 11: found duplicate key "output"'),
    "tab": (JOB.replace("  output", "\toutput"), r"job.yaml, line 10: .* not tabs"),
    "unclosed": (JOB.replace("tiny}", "tiny"), r"job.yaml, line 6: .* starts on line 5"),
    "tag": (JOB.replace("corpus", "!env CORPUS"), r"line 8: .*!env"),
    "wrong-tag": (JOB.replace("10", "!!int ten"), "a value cannot be read"),
    "latin-1": (f"# café\n{JOB}".encode("latin-1"), "save it as UTF-8"),
    "empty": ("# nothing\n", "holds no job"),
    "text": ("hello", "holds no job"),
    "only-others": (f"{SECRET}---\n{SECRET}", "holds no job"),
    "two-jobs": (f"{JOB}---\n{JOB}", "there are two of PretrainJob"),
    "ppo": (JOB.replace("PretrainJob", "PPOJob"), r"^kind: PPOJob is not supported; [^\n]*$"),
    "secret": (SECRET, r"^kind: Secret is not supported; expected PretrainJob, SFTJob, DPOJob$"),
    "long": (JOB + "#" * MAX_FILE_BYTES, "at most 1 MiB"),
    "aliases": (alias_bomb("a{n}: &a{n} [{uses}]"), "too large"),
    "merges": (alias_bomb("a{n}: &a{n} {{<<: [{uses}]}}"), "too large"),
    "cycle": ("a: &a [*a]", "too large"),
    "deep": ("[" * 100_000, "too large"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent.yaml: cannot read the job file: No such file"):
        load_job(tmp_path / "absent.yaml")
    with pytest.raises(InputError, match="Is a directory"):
        load_job(tmp_path)


@given(st.lists(st.sampled_from([*"[]{}:,-?&*!|>'\"%#\n \ta1", "<<", "!!set", "0x", "---", "\\U"])))
def test_any_text_is_read_or_refused_with_its_origin(pieces):
    try:
        outcome = read_documents("".join(pieces), "origin")
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or outcome.startswith("origin")


def test_local_paths_start_at_the_job_file(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    uris = ["../a/*.txt", "~/b", "file:///c", "file://d", "/e/", "s3://bucket/f"]
    sources = json.dumps([{"uri": uri} for uri in uris])
    spec = load(
        JOB,
        f"spec.data.sources={sources}",
        "spec.data.validation[0].uri=held",
        "spec.model.tokenizer=./bytes",
    ).spec
    assert [source.uri for source in spec.data.sources] == [
        f"{tmp_path.parent}/a/*.txt",
        "/home/user/b",
        "/c",
        f"{tmp_path}/d",
        "/e",
        "s3://bucket/f",
    ]
    assert spec.data.validation[0].uri == f"{tmp_path}/held"
    assert (spec.model.tokenizer, spec.output) == (f"{tmp_path}/bytes", f"{tmp_path}/out")
    assert load(JOB, "spec.model.tokenizer=bytes").spec.model.tokenizer == "bytes"


def test_the_working_folder_does_not_change_the_job(load, tmp_path, monkeypatch):
    expected = load()
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    assert load_job(Path("../job.yaml")) == expected


@pytest.mark.parametrize("uri", ["text", "text/*.txt", "**/*.txt", "text/a[2].txt"])
def test_glob_characters_in_the_job_files_folder_are_plain_text(tmp_path, uri):
    for folder in "run[1]", "run1":
        (tmp_path / folder / "text").mkdir(parents=True)
        (tmp_path / folder / "text/a[2].txt").write_text("words")
    (tmp_path / "run[1]/job.yaml").write_text(JOB.replace("corpus", repr(uri)))
    spec = load_job(tmp_path / "run[1]/job.yaml").spec
    listing = list_source(spec.data.sources[0].uri, spec.output)
    assert list(listing.texts) == [f"{tmp_path}/run[1]/text/a[2].txt"]
    assert spec.output == f"{tmp_path}/run[1]/out"


@pytest.mark.parametrize("field", ["output", "model.tokenizer", "data.sources[0].uri"])
def test_an_unknown_scheme_names_its_field(load, field):
    with pytest.raises(InputError) as error:
        load(JOB, f"spec.{field}=s4://bucket/key")
    assert str(error.value).startswith(f"spec.{field}: unknown URI scheme 's4'")


def test_overrides_set_append_and_remove_in_order(load):
    spec = load(
        JOB,
        "spec.training.steps=null",
        "spec.training.tokens=2M",
        "spec.training.schedule.warmupSteps=3",
        "spec.data.sources.1.uri=s3://bucket/a=b",
        "spec.data.sources[0]=null",
        "spec.parallelism.tp=null",
    ).spec
    assert (spec.training.steps, spec.training.tokens) == (None, 2_000_000)
    assert spec.training.schedule.warmup_steps == 3
    assert [source.uri for source in spec.data.sources] == ["s3://bucket/a=b"]


def test_an_override_leaves_the_other_use_of_an_alias_alone(load):
    content = JOB.replace("sources:", "sources: &all").replace(
        "  tra", "    validation: *all\n  tra"
    )
    data = load(content, "spec.data.validation[0].uri=/held").spec.data
    assert (Path(data.sources[0].uri).name, data.validation[0].uri) == ("corpus", "/held")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("spec.output", "expected PATH=VALUE"),
        ("spec..output=x", "expected PATH=VALUE"),
        ("nodes.count=2", "did you mean spec.nodes.count?"),
        ("spec.nodes.count=", "the value is empty"),
        ("spec.output.x=1", "'out' is a single value"),
        ("spec.data.sources[2].uri=x", "index from 0 to 1, not 2"),
        ("spec.data.sources.uri=x", "index from 0 to 1, not uri"),
        ("spec.nodes={count: 2", "--set spec.nodes, line 1"),
        ("spec.nodes.cuont=2", "spec.nodes.cuont: unknown field; did you mean count?"),
        ("spec.training.stpes=null", "spec.training.stpes: unknown field; did you mean steps?"),
    ],
)
def test_a_bad_override_is_refused(load, override, message):
    with pytest.raises(InputError) as error:
        load(JOB, override)
    assert message in str(error.value)
