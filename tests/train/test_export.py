"""`outlast export`, and a job that starts from another's output or checkpoint."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from outlast.main import app
from outlast_api.errors import InputError
from outlast_api.job import PretrainSpec
from outlast_api.model_spec import ModelSpec
from outlast_core.data.tokenizer import load_tokenizer
from outlast_core.output.log import CheckpointId, Commit, Creation, Finish, RunLog
from outlast_core.output.manifest import CheckpointDamagedError, rank_file_name
from outlast_core.weights.pinning import pin_weights
from outlast_train.inference.loading import load_decoder
from outlast_train.model import export
from outlast_train.model.hugging_face import llama_name
from outlast_train.state import checkpoint as reading
from tests.jobs import small_job
from tests.train.families import job_from, load_export
from tests.train.jobs import MODEL, make_job, make_layout, rewritten, run, whole_state

TIED = MODEL.model_copy(update={"family": "qwen2", "vocab_size": 259, "tied_embeddings": True})
TEMPLATE = "{% for m in messages %}{{ m.content }}!{% endfor %}"
FIRST, LAST = CheckpointId(1, 1, 1), CheckpointId(1, 1, 3)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """An unfinished job's output, with two checkpoints."""
    folder = tmp_path_factory.mktemp("original")
    output, tokenizer = folder / "output", load_tokenizer(ModelSpec(preset="tiny"))
    job = make_job(
        TIED, tokenizer=tokenizer.info.model_copy(update={"stop_ids": [33, 256]}), steps=3
    )
    done = run(folder, job, make_layout(dp=2, tp=2), save_at=(FIRST.step,))
    log = RunLog(str(output))
    log.append(Creation(spec=PretrainSpec(**small_job(output)["spec"]), job=job))
    for checkpoint in FIRST, LAST:
        shutil.copytree(done.checkpoints[checkpoint.step], checkpoint.uri(str(output)))
        log.append(Commit(checkpoint=checkpoint, retired=[]))
    (output / "tokenizer").mkdir()
    for name, content in tokenizer.files({"chat_template": TEMPLATE}).items():
        (output / "tokenizer" / name).write_bytes(content)
    return output


@pytest.fixture
def output(original, tmp_path):
    return shutil.copytree(original, tmp_path / "output")


def folder_of(output, checkpoint):
    return output / "checkpoints" / checkpoint.name


def weights_in(checkpoint):
    state = whole_state(checkpoint)
    return {k.removeprefix("weight/"): v for k, v in state.items() if k.startswith("weight/")}


def export_command(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False).stdout


def assert_holds(folder, checkpoint, dtype=torch.float32):
    expected = {llama_name(n): w.to(dtype).float() for n, w in weights_in(checkpoint).items()}
    found = dict(load_export(folder).named_parameters())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_any_checkpoint_is_exported(output, tmp_path):
    assert "holds step 3 in fp32" in export_command(output, tmp_path / "newest")
    assert_holds(tmp_path / "newest", folder_of(output, LAST))
    export_command(output, tmp_path / "by-step", "--step=1", "--precision=bf16")
    assert_holds(tmp_path / "by-step", folder_of(output, FIRST), torch.bfloat16)
    export_command(f"{folder_of(output, FIRST)}/", tmp_path / "by-name")
    assert_holds(tmp_path / "by-name", folder_of(output, FIRST))


def test_an_export_has_its_template_and_stop_tokens_and_one_tied_matrix(output, tmp_path):
    export_command(output, folder := tmp_path / "model")
    assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [33, 256]
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert "lm_head.weight" not in index["weight_map"]
    assert index["metadata"]["total_size"] == 4 * load_export(folder).num_parameters()


def test_generation_settings_are_handed_on(output, tmp_path):
    export_command(output, base := tmp_path / "base")
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    GenerationConfig(**sampling, eos_token_id=7).save_pretrained(base)
    job = RunLog(str(output)).job.model_copy(update={"weights": pin_weights(str(base)).source})
    job = type(job).model_validate_json(job.model_dump_json())
    export.export_model(job, str(output), str(folder_of(output, LAST)))
    found = GenerationConfig.from_pretrained(output / "model").to_dict()
    assert found.items() >= sampling.items()
    assert found["eos_token_id"] == [33, 256]


def test_large_pieces_are_read_in_parts_and_still_checked(output, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "BAND_BYTES", 500)
    sizes, read_into = [], reading.read_into

    def measured(uri, start, targets, peers):
        sizes.extend(target.nbytes for target in targets if start)
        return read_into(uri, start, targets, peers)

    monkeypatch.setattr(reading, "read_into", measured)
    export_command(output, tmp_path / "model")
    assert_holds(tmp_path / "model", folder_of(output, LAST))
    assert max(sizes) <= 500
    file = folder_of(output, LAST) / rank_file_name(1)
    content = bytearray(file.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    file.write_bytes(content)
    with pytest.raises(CheckpointDamagedError, match=f"{file} is altered"):
        export_command(output, tmp_path / "damaged")
    assert not list((tmp_path / "damaged").iterdir())


def test_what_cannot_be_exported_is_explained(output, tmp_path):
    for arguments, message in [
        ((output, tmp_path / "new", "--step=2"), f"no checkpoint of step 2; it has {FIRST.name}"),
        ((output, tmp_path / "new", "--step=0"), "no checkpoint of step 0"),
        ((tmp_path, tmp_path / "new"), "neither a job's output nor a checkpoint"),
        ((output, output), "DESTINATION: .* is not empty"),
        ((output, output / "tokenizer/tokenizer.json"), "DESTINATION: .* is not empty"),
    ]:
        with pytest.raises(InputError, match=message):
            export_command(*arguments)


def test_a_job_takes_a_checkpoints_weights_and_not_its_moments(output, tmp_path):
    checkpoint = folder_of(output, FIRST)
    assert pin_weights(str(checkpoint)).stop_ids == (33, 256)
    start = rewritten(tmp_path, job_from(checkpoint), make_layout(stages=(1, 2)))
    torch.testing.assert_close(weights_in(start), weights_in(checkpoint), rtol=0, atol=0)
    assert not any(v.any() for key, v in whole_state(start).items() if "moment/" in key)


def test_a_pinned_checkpoint_that_is_replaced_or_pruned_is_named(output):
    checkpoint = folder_of(output, FIRST)
    pinned = pin_weights(str(checkpoint))
    rounded = load_decoder(pinned, "bf16").embedding.weight
    assert torch.equal(rounded, weights_in(checkpoint)["embedding.weight"].bfloat16())
    (checkpoint / rank_file_name(2)).unlink()
    with pytest.raises(InputError, match=f"{checkpoint}/{rank_file_name(2)} is missing"):
        load_decoder(pinned)
    shutil.copytree(folder_of(output, LAST), checkpoint, dirs_exist_ok=True)
    with pytest.raises(InputError, match=f"{checkpoint}/manifest.json has changed"):
        load_decoder(pinned)
    shutil.rmtree(checkpoint)
    with pytest.raises(InputError, match=f"{checkpoint}/manifest.json is gone"):
        load_decoder(pinned)


def test_an_output_stands_for_its_model_once_it_has_finished(output):
    with pytest.raises(InputError, match=f"has not finished; .*{LAST.name}"):
        pin_weights(str(output))
    export_command(output, output / "model")
    RunLog(str(output)).append(Finish())
    assert pin_weights(str(output)) == pin_weights(str(output / "model"))
