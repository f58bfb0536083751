import json
from pathlib import Path

import pytest

from outlast_api.errors import InputError
from outlast_api.yaml_input import read_documents
from outlast_corpus.pipeline.corpus_file import load_corpus
from tests.corpus.jobs import prepare, put
from tests.corpus.pipeline.runs import corpus, results

EXAMPLE = Path(__file__).parents[3] / "examples/corpus/corpus.yaml"


def test_the_example_ends_in_a_block_that_a_job_takes(tmp_path, capsys):
    output = tmp_path / "my corpus: [1]"
    command = "build", EXAMPLE, f"--set=output={json.dumps(str(output))}"
    command += ("--set=sources[1].uri=../../crds/**/*.py",)
    command += ("--set=sources[3]={name: again, uri: ../../docs/*.md, domain: prose}",)
    corpus(*command)
    said, report = capsys.readouterr().out, json.loads((output / "report.json").read_text())
    block = (output / "data.yaml").read_text()
    assert said.endswith(block)
    copies = report["dedup"]["manual"]["documents"]
    assert report["dedup"]["again"]["removed"] == {"exact_copy": copies}
    assert f"again: kept 0 of {copies} documents" in said

    (spec,) = read_documents(block, "data.yaml")
    data = prepare(
        tmp_path / "job", *spec["data"]["sources"], model={"preset": "tiny"} | spec["model"]
    )
    assert {source.name: source.tokens for source in data.sources} == report["tokens"]
    manual, engine, operator = data.sources
    assert (manual.weight, engine.weight + operator.weight) == pytest.approx((0.4, 0.6), 1e-3)
    assert engine.weight / operator.weight == pytest.approx(engine.tokens / operator.tokens, 1e-3)
    assert f"are seen {400_000 / manual.tokens:.2f} times" in said

    # New weights cost nothing, and a new tokenizer leaves the documents alone.
    times = {path: path.stat().st_mtime_ns for path in output.rglob("part-*")}
    corpus(*command, "--set=weights.prose=0.6")
    assert "weight: 0.5}" in (output / "data.yaml").read_text()
    before = results(output)
    with pytest.raises(InputError, match="vocabSize 4096, not 512"):
        corpus(*command, "--set=tokenizer.vocabSize=512")
    assert results(output) == before
    corpus(*command, "--set=tokenizer.vocabSize=512", "--overwrite")
    changed = {path.suffix for path, time in times.items() if path.stat().st_mtime_ns != time}
    assert changed == {".bin", ".idx"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("weights.zh=1", r"weights\.zh: no source has this domain; there are prose, code"),
        ("weights.code=null", r"weights\.code: is required"),
        ("sources[1].name=manual", r"sources\[1\]\.name: manual is used twice"),
        ("sources[0].name=../up", r"sources\[0\]\.name: "),
        ("dedup.treshold=0.9", r"dedup\.treshold: unknown field; did you mean threshold"),
        ("tokenizer.uri=bytes", r"tokenizer\.uri: .* remove the settings for training"),
    ],
)
def test_a_wrong_field_is_named(change, message):
    with pytest.raises(InputError, match=message):
        load_corpus(EXAMPLE, [change])


def test_a_build_takes_no_folder_that_holds_other_files(tmp_path):
    put(tmp_path / "report.json", "mine")
    with pytest.raises(InputError, match=r"already holds report\.json"):
        corpus("build", EXAMPLE, f"--set=output={tmp_path}", "--overwrite")
    assert results(tmp_path) == {"/report.json": b"mine"}
