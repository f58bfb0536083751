"""Weights in each form that people have them in, and what is said of those that are wrong."""

import errno
import hashlib
import json
import os
import shutil
import threading
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import huggingface_hub
import pytest
import safetensors.torch
import torch

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.attempt import Vitals
from outlast_core.weights.pinning import pin_weights
from outlast_train.inference.loading import load_decoder
from outlast_train.model.hugging_face import llama_name
from outlast_train.state import imported
from outlast_train.state.load import Wanted
from tests.train.families import job_from, random_model
from tests.train.jobs import make_layout
from tests.train.logits import rank_logits
from tests.train.ranks import outcomes_on_ranks

MODEL = random_model("qwen3")
STATE = MODEL.state_dict()
WHOLE = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    MODEL.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def shards(tmp_path):
    MODEL.save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    return tmp_path / "shards"


def read(uri):
    state = load_decoder(pin_weights(str(uri))).state_dict()
    return {llama_name(name): weight for name, weight in state.items()}


def assert_reads(uri, dtype=torch.float32):
    expected = {name: weight.to(dtype).float() for name, weight in STATE.items()}
    torch.testing.assert_close(read(uri), expected, rtol=0, atol=0)


def rewrite(folder, state):
    safetensors.torch.save_file({n: w.clone() for n, w in state.items()}, folder / WHOLE)


def without(*names):
    return {name: weight for name, weight in STATE.items() if name not in names}


def save_torch_shards(folder):
    """As DeepSeek LLM is published, but with tensors that are views, too."""
    (folder / WHOLE).unlink()
    state = {name: weight.bfloat16() for name, weight in STATE.items()}
    down, up = "model.layers.0.mlp.down_proj.weight", "model.layers.1.mlp.up_proj.weight"
    state[down] = state[down].T.contiguous().T
    state[up] = torch.cat([state[up] + 1, state[up]])[len(state[up]) :]
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_a_tied_matrix_may_have_either_name_or_both(folder, dtype, absent):
    rewrite(folder, {name: weight.to(dtype) for name, weight in without(absent).items()})
    assert_reads(folder, dtype)


def test_torch_files_whole_and_sharded(folder, monkeypatch):
    monkeypatch.setattr(imported, "BAND_BYTES", 1000)
    save_torch_shards(folder)
    assert_reads(folder, torch.bfloat16)
    torch.save(STATE, folder / "pytorch_model.bin")
    assert_reads(folder)


def test_folders_in_s3(folder, shards, s3):
    save_torch_shards(folder)
    for file in (*folder.iterdir(), *shards.iterdir()):
        storage.upload(file, f"{s3}/{file.parent.name}/{file.name}")
    assert_reads(f"{s3}/shards/")
    assert_reads(f"{s3}/model", torch.bfloat16)
    pinned = pin_weights(f"{s3}/model")
    storage.write(
        f"{s3}/model/pytorch_model-1.bin", (folder / "pytorch_model-1.bin").read_bytes()[::-1]
    )
    with pytest.raises(InputError, match=r"pytorch_model-1\.bin has changed"):
        load_decoder(pinned)


def test_a_piece_costs_only_its_own_file_and_rows(shards, monkeypatch):
    pinned, reads, plain_read = pin_weights(str(shards)), [], storage.read
    monkeypatch.setattr(storage, "read", lambda *given: reads.append(given) or plain_read(*given))
    piece = torch.empty(5, 32)
    wanted = {"layers.1.feed_forward.up": Wanted(piece, (7, 0), (55, 32))}
    imported.import_weights(pinned.source, pinned.model, wanted)
    assert torch.equal(piece, STATE["model.layers.1.mlp.up_proj.weight"][7:12])
    _index, length, header, values = reads
    assert length[0] == header[0] == values[0]
    assert values[2] - values[1] == piece.nbytes


def pickled(content, **options):
    def spoil(folder):
        (folder / WHOLE).unlink()
        torch.save(content, folder / "pytorch_model.bin", **options)

    return spoil


def cut_torch_file(folder):
    pickled(STATE)(folder)
    os.truncate(folder / "pytorch_model.bin", 50_000)


NORM, HEAD = "model.norm.weight", "lm_head.weight"
FAULTS = {
    f"lacks {NORM}": lambda f: rewrite(f, without(NORM)),
    "holds score.weight": lambda f: rewrite(f, STATE | {"score.weight": torch.ones(1)}),
    rf"{NORM} in the shape \[5\]": lambda f: rewrite(f, STATE | {NORM: torch.ones(5)}),
    f"{NORM} as I8; quantised": lambda f: rewrite(f, STATE | {NORM: STATE[NORM].char()}),
    "set tie_word_embeddings to false": lambda f: rewrite(f, STATE | {HEAD: STATE[HEAD] + 1}),
    f"{WHOLE} is cut short": lambda f: os.truncate(f / WHOLE, 50_000),
    f"{WHOLE} is cut short or damaged": lambda f: (f / WHOLE).write_text("<html>Sign in</html>"),
    "Git LFS pointer": lambda f: (f / WHOLE).write_text("version 1\noid sha256:0\n"),
    "has no weights": lambda f: (f / WHOLE).unlink(),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not JSON": lambda f: (f / "config.json").write_text("{"),
    "does not exist": shutil.rmtree,
    "holds more than tensors": pickled({NORM: Fraction(1, 2)}),
    "not a model's state_dict": pickled({"model": STATE}),
    "PyTorch 1.6 or later": pickled(STATE, _use_new_zipfile_serialization=False),
    "pytorch_model.bin is cut short": cut_torch_file,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_folder_is_explained(folder, message):
    FAULTS[message](folder)
    with pytest.raises(InputError, match=message) as raised:
        read(folder)
    assert str(folder) in str(raised.value)


def test_a_file_that_changes_while_it_is_read_is_named(folder, monkeypatch):
    read_band = imported._read_band

    def change_and_read(*band):
        os.utime(folder / WHOLE, (1, 1))
        read_band(*band)

    monkeypatch.setattr(imported, "_read_band", change_and_read)
    with pytest.raises(InputError, match=f"{WHOLE} has changed"):
        read(folder)


def test_every_rank_stops_with_the_name_of_a_lost_file(shards):
    job, layout = job_from(shards), make_layout(stages=(1, 2))
    lost = json.loads((shards / f"{WHOLE}.index.json").read_text())["weight_map"][NORM]
    (shards / lost).unlink()
    for error in outcomes_on_ranks(2, rank_logits, layout, job, None):
        assert isinstance(error, InputError)
        assert f"{shards / lost} is gone" in str(error)


class Hub(BaseHTTPRequestHandler):
    """One gated model, org/gated, whose description is public, as on the real hub."""

    def do_GET(self):
        server, parts = self.server, self.path.partition("?")[0].split("/")
        if server.down:
            return self.answer(503)
        if "gated" not in parts:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if parts[1] == "api":
            commit = parts[-1] if "revision" in parts else max(server.commits)
            root = server.commits[commit]
            files = [{"rfilename": str(file.relative_to(root))} for file in root.rglob("*.*")]
            info = {"id": "org/gated", "sha": commit, "siblings": files}
            return self.answer(200, body=json.dumps(info).encode())
        if self.headers["Authorization"] != "Bearer hf_made_up":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        commit, name = parts[4], "/".join(parts[5:])
        content = (server.commits[commit] / name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        return self.answer(200, headers, content)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@pytest.fixture
def hub(tmp_path, shards, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.down = {"a" * 40: shards}, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", api.hf_hub_download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        yield server
        server.shutdown()


def test_a_hub_model_stays_at_its_commit_and_the_token_is_not_stored(hub, folder, tmp_path):
    pinned = pin_weights("hf://org/gated")
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    rewrite(folder, {name: weight.half() for name, weight in STATE.items()})
    hub.commits["b" * 40] = folder
    assert torch.equal(load_decoder(pinned).norm.weight, STATE[NORM])
    assert_reads("hf://org/gated", torch.float16)
    assert pin_weights("hf://org/gated@" + "a" * 40) == pinned
    stored = [file.read_bytes() for file in tmp_path.glob("cache/**/*") if file.is_file()]
    assert b"hf_made_up" not in b"".join([repr(pinned).encode(), *stored])


def test_the_template_for_tools_is_fetched(hub, shards):
    name = "additional_chat_templates/tool_use.jinja"
    storage.write(f"{shards}/{name}", b"For tools")
    assert storage.read(f"{pin_weights('hf://org/gated').tokenizer}/{name}") == b"For tools"


def test_a_download_shows_signs_of_life(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 100)
    pinned, first, cached = pin_weights("hf://org/gated"), Vitals(), Vitals()
    for vitals in first, cached:
        wanted = {"norm.weight": Wanted(torch.empty(32), (0,), (32,))}
        imported.import_weights(pinned.source, pinned.model, wanted, vitals)
    assert first.ticks > cached.ticks + 50


def test_a_cache_that_cannot_be_written_is_no_outage(hub, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("A file, in which not even root can make a folder")
    with pytest.raises(InputError, match=f"cannot be kept in {tmp_path}/cache .* set HF_HOME"):
        pin_weights("hf://org/gated")
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for error in full, RuntimeError(f"I/O error: {full.strerror} (os error 28)"):
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error))
        with pytest.raises(InputError, match=r"No space left.* set HF_HOME"):
            pin_weights("hf://org/gated")


def test_offline_the_cache_serves(hub, monkeypatch):
    assert_reads("hf://org/gated")
    online = pin_weights("hf://org/gated")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pin_weights("hf://org/gated@" + "a" * 40) == online
    assert_reads("hf://org/gated@" + "a" * 40)
    with pytest.raises(InputError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        pin_weights("hf://org/absent")


def test_the_hubs_refusals_are_explained(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    for uri, message in {
        "hf://org/gated": r"is gated; .* HF_TOKEN",
        "hf://org/absent": "404 for hf://org/absent",
        "hf://org/gated/too/deep": "should be hf://ORG/NAME",
    }.items():
        with pytest.raises(InputError, match=rf"^spec\.model\.weights: .*{message}"):
            pin_weights(uri)
    hub.down = True
    with pytest.raises(storage.StoreUnavailableError):
        pin_weights("hf://org/gated")
