"""Snapshots hold their own step's state, and a load takes nothing on trust."""

import errno
import json
import os
import subprocess
import sys
import threading
from unittest.mock import Mock

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outlast_core import storage
from outlast_core.attempt import Attempt
from outlast_core.output.manifest import CheckpointDamagedError, TensorInfo, rank_file_name
from outlast_train.engine import loop
from outlast_train.parallel.pieces import saved_pieces
from outlast_train.state import shared_file
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.load import Wanted, load
from outlast_train.state.shared_file import SharedFile
from outlast_train.state.snapshot import Snapshots
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    Counting,
    StoringHost,
    assert_equal_states,
    make_job,
    make_layout,
    run,
    train_rank,
    whole_state,
)
from tests.train.ranks import outcomes_on_ranks
from tests.train.tampering import copy_of, edit_manifest, rewrite_tensors

JOB = make_job(steps=3)
SECOND = rank_file_name(1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return run(tmp_path_factory.mktemp("saved"), JOB, make_layout(dp=2, tp=2), save_at=(2,))


@pytest.fixture(scope="module")
def state(saved):
    return whole_state(saved.last)


def load_all(folder, like):
    wanted = {
        key: Wanted(torch.empty_like(value), (0,) * value.ndim, value.shape)
        for key, value in like.items()
    }
    load(Checkpoint(str(folder)), wanted)
    return {key: want.tensor for key, want in wanted.items()}


def upload(folder, bucket):
    for file in folder.iterdir():
        storage.upload(file, f"{bucket}/{file.name}")
    return bucket


@given(*[st.integers(1, 9)] * 4, st.sampled_from([None, 0, 1]))
def test_saved_pieces_cover_a_tensor_once(rows, columns, dp, tp, tp_dim):
    info, covered = TensorInfo(shape=(rows, columns), stage=1, tp_dim=tp_dim), 0
    for rank, piece in saved_pieces(info, make_layout(dp, tp, (1, 1))).items():
        assert rank // (dp * tp) == 1
        (top, left), (height, width) = piece.offsets, piece.sizes
        margins = (left, columns - left - width, top, rows - top - height)
        covered += torch.nn.functional.pad(torch.ones(height, width), margins)
    assert covered.eq(1).all()


def test_a_checkpoint_holds_each_value_once_under_its_public_name(saved, state):
    assert sum(value.numel() for value in state.values()) == 3 * MODEL.parameters
    in_layer = ["attention_norm.weight", "feed_forward_norm.weight"]
    in_layer += [f"attention.{name}" for name in ("query", "key", "value", "output")]
    in_layer += [f"feed_forward.{name}" for name in ("gate", "up", "down")]
    names = [f"layers.{index}.{name}" for index in range(3) for name in in_layer]
    names += ["embedding.weight", "norm.weight", "head.weight"]
    kinds = ("weight", "first_moment", "second_moment")
    assert set(state) == {f"{kind}/{name}" for kind in kinds for name in names}
    for rank, host in enumerate(saved.hosts):
        assert [(piece.step, piece.last) for piece in host.pieces] == [(2, False), (3, True)]
        assert host.pieces[-1].file.size == (saved.last / rank_file_name(rank)).stat().st_size
        assert bool(host.results) == bool(host.pieces[-1].tensors) == (rank == 0)


def test_a_load_reads_from_disk_and_from_s3(saved, state, s3):
    for folder in (saved.last, upload(saved.last, s3)):
        torch.testing.assert_close(load_all(folder, state), state, rtol=0, atol=0)


def flip(position):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[position] ^= 1
        path.write_bytes(content)

    return damage


def from_the_step_before(path):
    earlier = json.loads((path.parent / "manifest.json").read_text())["step"] - 1
    path.write_bytes(path.read_bytes().replace(b"%020d" % (earlier + 1), b"%020d" % earlier, 1))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        pytest.param(SECOND, os.remove, id="missing"),
        pytest.param(SECOND, lambda path: os.truncate(path, 0), id="empty"),
        pytest.param(SECOND, lambda path: os.truncate(path, 100), id="half-a-header"),
        pytest.param(SECOND, lambda path: os.truncate(path, 20_000), id="half-the-tensors"),
        pytest.param(SECOND, lambda path: os.truncate(path, path.stat().st_size - 1), id="short"),
        pytest.param(SECOND, flip(0), id="header-length"),
        pytest.param(SECOND, flip(7), id="huge-header-length"),
        pytest.param(SECOND, flip(200), id="header"),
        pytest.param(SECOND, flip(-1), id="tensor"),
        pytest.param(SECOND, from_the_step_before, id="another-step"),
        pytest.param("manifest.json", os.remove, id="no-manifest"),
        pytest.param("manifest.json", lambda path: os.truncate(path, 50), id="half-a-manifest"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, saved, state, s3, name, damage):
    checkpoint = copy_of(tmp_path, saved.last)
    damage(checkpoint / name)
    for folder in (checkpoint, upload(checkpoint, s3)):
        with pytest.raises(CheckpointDamagedError, match=f"{folder}/{name}"):
            load_all(folder, state)


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest.update(step=2),
        lambda manifest: manifest.update(totalTokens=1),
        lambda manifest: manifest.update(formatVersion=2),
        lambda manifest: manifest["files"].pop(),
        lambda manifest: manifest["files"].reverse(),
        lambda manifest: manifest["layout"].update(dp=4, tp=1),
        lambda manifest: manifest["layout"].update(dp=-2, tp=-2),
        lambda manifest: manifest["tensors"].pop("norm.weight"),
        lambda manifest: manifest["tensors"]["head.weight"].update(shape=[100, 32]),
        lambda manifest: manifest["tensors"]["head.weight"].update(stage=1),
        lambda manifest: manifest["tensors"]["head.weight"].update(tpDim=1),
        lambda manifest: manifest["tensors"]["head.weight"].update(tpDim=2),
    ],
)
def test_an_altered_manifest_is_refused(tmp_path, saved, state, edit):
    checkpoint = copy_of(tmp_path, saved.last)
    edit_manifest(checkpoint, edit)
    with pytest.raises(CheckpointDamagedError, match=r"manifest\.json"):
        load_all(checkpoint, state)


@pytest.mark.parametrize("kind", ["weight", "first_moment", "second_moment"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, saved, kind):
    lost = f"{kind}/norm.weight"
    checkpoint = rewrite_tensors(
        tmp_path, saved.last, lambda tensors: {k: v for k, v in tensors.items() if k != lost}
    )
    with pytest.raises(CheckpointDamagedError, match=f"{rank_file_name(0)} lacks .*{lost}"):
        run(tmp_path, JOB, ONE_PROCESS, checkpoint)


def test_all_ranks_hear_of_damage_that_one_finds(tmp_path, saved):
    checkpoint = copy_of(tmp_path, saved.last)
    flip(-1)(checkpoint / SECOND)
    layout = make_layout(stages=(1, 2))
    attempt = Attempt(job=JOB, output="", layout=layout, checkpoint=str(checkpoint))
    for error in outcomes_on_ranks(2, train_rank, attempt, StoringHost(tmp_path), Counting()):
        assert isinstance(error, CheckpointDamagedError)
        assert SECOND in str(error)


def test_a_store_that_is_down_is_not_damage(saved, state, monkeypatch):
    def read(uri, start=None, end=None):
        if uri.endswith(SECOND):
            raise storage.StoreUnavailableError("503")
        return original(uri, start, end)

    original = storage.read
    monkeypatch.setattr(storage, "read", read)
    with pytest.raises(storage.StoreUnavailableError, match="503"):
        load_all(f"file://{saved.last}", state)


def train_with_a_late_copy(attempt, host, batches, device):
    """The copy of step 1 starts only once step 2 has its gradients and waits for it."""
    waiting, copy, wait = threading.Event(), Snapshots._copy, Snapshots.wait_for_copy

    def late_copy(snapshots, memory):
        assert waiting.wait(60), "training did not go on during the snapshot"
        return copy(snapshots, memory)

    def noted_wait(snapshots):
        if host.step == 2:
            waiting.set()
        wait(snapshots)

    Snapshots._copy, Snapshots.wait_for_copy = late_copy, noted_wait
    return train_rank(attempt, host, batches, device)


def test_a_slow_snapshot_holds_its_own_step(tmp_path):
    slow = run(tmp_path, JOB, ONE_PROCESS, rank=train_with_a_late_copy, save_at=(1,))
    assert_equal_states(slow.checkpoints[1], run(tmp_path, JOB, ONE_PROCESS, stop_at=1).last)


def train_and_count_resources(attempt, host, batches, device):
    def count(piece):
        process = psutil.Process()
        mapped = [area for area in process.memory_maps(False) if "memory-" in area.path]
        host.results.append((process.num_fds(), process.num_threads(), len(mapped)))
        if piece.step % 2:
            piece.path.unlink()

    host.store, host.step_done = count, id
    loop.train(attempt, host, torch.device(device), batches)
    return host.results


def test_many_snapshots_leak_nothing_even_if_the_host_removes_files(tmp_path):
    attempt = Attempt(job=make_job(steps=40), output="", layout=ONE_PROCESS)
    arguments = (attempt, StoringHost(tmp_path, save_at=range(40)), Counting(), "cpu")
    (counts,) = outcomes_on_ranks(1, train_and_count_resources, *arguments)
    assert len(counts) == 40
    assert counts[-1] == counts[5]
    assert counts[-1][2] == 1


def test_full_shared_memory_is_a_clear_error(tmp_path):
    script = f"{SharedFile.__name__}(Path('{tmp_path}/snapshot'), 2**21, False)"
    imports = "from pathlib import Path; from outlast_train.state.shared_file import SharedFile"
    own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1m none {tmp_path}"
    if subprocess.run([*own_mounts, mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    command = [*own_mounts, f'{mount} && "$0" -c "$1"', sys.executable, f"{imports}; {script}"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 1
    assert f"[Errno {errno.ENOSPC}] no room for a snapshot of 2,097,152 bytes" in outcome.stderr


@pytest.mark.parametrize("code", [0, 1], ids=["pinned", "refused"])
def test_a_file_serves_whether_or_not_cuda_pins_it(tmp_path, monkeypatch, caplog, code):
    cuda = Mock(**{"cudaHostRegister.return_value": code, "cudaHostUnregister.return_value": 0})
    monkeypatch.setattr(shared_file, "cudart", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "CudaError", RuntimeError)
    monkeypatch.setattr(torch.cuda, "check_error", Mock())
    file = SharedFile(tmp_path / "snapshot", 3, True)
    file.bytes.fill_(7)
    file.release()
    assert (tmp_path / "snapshot").read_bytes() == b"\7\7\7"
    assert (f"cannot pin {tmp_path}/snapshot" in caplog.text) == bool(code)
    assert cuda.cudaHostUnregister.called == (not code)


def test_a_snapshot_that_fails_ends_the_training(tmp_path):
    attempt = Attempt(job=JOB, output="", layout=ONE_PROCESS)
    host = StoringHost(tmp_path / "absent", save_at=(1,))
    (error,) = outcomes_on_ranks(1, train_rank, attempt, host, Counting())
    assert isinstance(error, FileNotFoundError)
