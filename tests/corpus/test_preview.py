"""`outlast preview`."""

import json

from typer.testing import CliRunner

from outlast.main import app
from outlast_core.weights.config import trained_positions
from outlast_core.weights.pinning import pin_weights
from outlast_corpus.prepare import prepare_data
from tests.corpus.chats import CHATML, lines, prepare, spec, stored, tokenizer_folder
from tests.corpus.jobs import put

RECORDS = [{"prompt": "one \x1b[2J", "completion": "two"}, {"prompt": "one", "completion": ""}]


def job(kind, model, source):
    name = kind.lower()
    body = {"model": model, "data": {"sources": [{"uri": source}]}, "output": name}
    body |= {"training": {"steps": 1}}
    head = {"apiVersion": "training.outlast.dev/v1alpha1", "kind": kind}
    return json.dumps({**head, "metadata": {"name": name}, "spec": body})


def after(kind):
    return {"fromJob": {"kind": kind, "name": kind.lower()}}


def test_a_chain_is_previewed_before_it_has_run_and_nothing_is_written(tmp_path):
    model = {"preset": "tiny", "tokenizer": tokenizer_folder(tmp_path / "tokenizer")}
    source = put(tmp_path / "a.jsonl", lines(RECORDS))
    put(tmp_path / "b.csv", "prompt,chosen,rejected\nQ,yes,no\n")
    jobs = [
        job("PretrainJob", model, "text"),
        job("SFTJob", {**after("PretrainJob"), "chatTemplate": CHATML}, "a.jsonl"),
        job("DPOJob", after("SFTJob"), "b.csv"),
    ]
    path = str(put(tmp_path / "chain.yaml", "\n---\n".join(jobs)))
    before = sorted(tmp_path.rglob("*"))
    text = CliRunner().invoke(app, ["preview", path], catch_exceptions=False).output
    assert sorted(tmp_path.rglob("*")) == before
    assert "one \\x1b[2J<|end|>\n<|start|>assistant\n⟦two<|end|>⟧\n" in text
    assert "Records: 2. Samples: 1," in text
    assert f"1 dropped as emptyReply (the reply is empty), first at {source}, line 2" in text
    assert text.endswith("<|start|>user\nQ<|end|>\n<|start|>assistant\n⟦no<|end|>⟧\n")

    found = json.loads(CliRunner().invoke(app, ["preview", path, "--job=sftjob", "--json"]).output)
    (shown,) = found["shown"][0]["conversations"]
    data = prepare(tmp_path / "out", source, model={**model, "chatTemplate": CHATML})
    assert [[(shown["tokens"], shown["isTarget"])]] == stored(data, tmp_path / "out")
    assert found["reasons"] == data.dropped

    refused = CliRunner().invoke(app, ["preview", path, "--job=pretrainjob"])
    assert "give --step N" in str(refused.exception)


def test_a_sample_past_the_models_context_is_remarked_on(tmp_path):
    folder = tokenizer_folder(tmp_path / "model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 320}
    put(
        tmp_path / "model/config.json",
        json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes}),
    )
    put(tmp_path / "model/model.safetensors", "")
    path = str(put(tmp_path / "job.yaml", job("SFTJob", {"weights": folder}, "a.jsonl")))
    for size, length, positions in (9, 4096, 2048), (3000, 2048, 2048), (3000, 2049, 2049):
        source = put(tmp_path / "a.jsonl", lines([{"prompt": "Q", "completion": "x" * size}]))
        arguments = ["preview", path, f"--set=spec.data.sequenceLength={length}"]
        said = CliRunner().invoke(app, arguments, catch_exceptions=False).stderr
        assert ("max_position_embeddings is 2,048" in said) == (positions > 2048)
        tuning = spec(tmp_path / f"{length}", source, model={"weights": folder}, length=length)
        origin = pin_weights(folder)
        assert trained_positions(origin.model, prepare_data(tuning, print, origin)) == positions


def test_a_model_pretrained_from_scratch_hands_on_no_template(tmp_path):
    model = {"preset": "tiny", "tokenizer": tokenizer_folder(tmp_path / "tokenizer", CHATML)}
    put(tmp_path / "a.jsonl", lines(RECORDS))
    jobs = [job("PretrainJob", model, "text"), job("SFTJob", after("PretrainJob"), "a.jsonl")]
    path = str(put(tmp_path / "chain.yaml", "\n---\n".join(jobs)))
    assert CliRunner().invoke(app, ["preview", path]).output.endswith("Assistant:⟦ two</s>⟧\n")
