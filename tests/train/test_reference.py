"""DPO's reference is computed once, and only ever from the starting weights."""

import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

from outlast_api.errors import OutlastError
from outlast_api.training_spec import TrainingPhase
from outlast_core import storage
from outlast_core.attempt import CorruptionError
from outlast_train.engine import feed, reference_pass
from outlast_train.engine.reference import ReferenceFiles
from tests.train.jobs import MODEL, ONE_PROCESS, make_layout, train_rank
from tests.train.tuning import Chats, assert_same_tuning, make_tuning_job, tune

JOB = make_tuning_job("dpo", steps=6, learning_rate=3e-3)
SKIPPING = make_tuning_job(
    "dpo", steps=6, learning_rate=3e-3, phases=[TrainingPhase(fromStep=4, skipSteps=2)]
)
BATCHES = 6 + 2
"""Of training, and of validation."""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    return output, tune(output, JOB, ONE_PROCESS, save_at=(3,))


def computed(run):
    (count,) = {host.reference_batches for host in run.hosts}
    return count


def stored(output):
    return {path.name: path.read_bytes() for path in (output / "reference").iterdir()}


def dying_in_the_fourth_batch(attempt, host, samples, device):
    def run_passes(*arguments):
        if host.reference_batches == 3:
            raise ConnectionResetError
        return original(*arguments)

    original, reference_pass.run_passes = reference_pass.run_passes, run_passes
    reference_pass.SAVE_SECONDS = reference_pass._SAVE_SHARE = 0
    train_rank(attempt, host, samples, device)


def test_the_pass_goes_on_after_a_fault_and_a_stop_in_other_layouts(tmp_path, unbroken):
    assert computed(unbroken[1]) == BATCHES
    with pytest.raises(ConnectionResetError):
        tune(tmp_path, JOB, make_layout(dp=2), rank=dying_in_the_fourth_batch)
    early = stored(tmp_path)
    stopped = tune(tmp_path, JOB, make_layout(stages=(2, 1)), stop_in_pass=2)
    assert stopped.hosts[0].vitals.reference_pairs == 5 * JOB.training.global_batch_size
    assert (computed(stopped), stopped.results, list(stopped.checkpoints)) == (2, [], [0])
    rest = tune(tmp_path, JOB, make_layout(tp=2), stopped.last)
    assert computed(rest) == BATCHES - 3 - 2
    assert early.items() < stored(tmp_path).items()
    assert_same_tuning(rest.results, unbroken[1].results)


def test_a_resume_neither_computes_nor_writes(tmp_path, unbroken):
    output, expected = unbroken
    shutil.copytree(output / "reference", tmp_path / "reference")
    resumed = tune(tmp_path, JOB, ONE_PROCESS, expected.checkpoints[3])
    assert (computed(resumed), stored(tmp_path)) == (0, stored(output))
    assert_same_tuning(resumed.results, expected.results, tolerance=1e-12)


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_a_lost_reference_comes_from_the_starting_weights_again(tmp_path, unbroken, harm):
    output, expected = unbroken
    for name, content in stored(output).items() if harm == "damaged" else ():
        storage.write(f"{tmp_path}/reference/{name}", content[:-1] + bytes([content[-1] ^ 1]))
    resumed = tune(tmp_path, JOB, ONE_PROCESS, expected.checkpoints[3])
    assert computed(resumed) == BATCHES
    assert resumed.results[0].reward_margin > 0.05
    assert_same_tuning(resumed.results, expected.results, tolerance=1e-12)


def test_a_skip_after_a_resume_adds_only_the_batches_that_it_reaches(tmp_path, unbroken):
    output, before = unbroken
    shutil.copytree(output / "reference", tmp_path / "reference")
    resumed = tune(tmp_path, SKIPPING, make_layout(dp=2), before.checkpoints[3])
    assert computed(resumed) == 2
    assert_same_tuning(resumed.results, tune(tmp_path / "fresh", SKIPPING, ONE_PROCESS).results)


def test_further_epochs_cost_nothing(tmp_path):
    job = make_tuning_job("dpo", steps=10**9)
    run = tune(tmp_path, job, ONE_PROCESS, samples=Chats(job, (10,), held_out=0), stop_at=4)
    assert (computed(run), len(run.results)) == (2, 4)


def noting_the_signs_of_life(attempt, host, samples, device):
    def run_passes(*arguments):
        before = host.vitals.ticks
        original(*arguments)
        host.signs.append((host.vitals.ticks - before, host.vitals.excused))

    def write(*arguments):
        host.signs.append(host.vitals.excused)

    host.signs, storage.write, reference_pass.SAVE_SECONDS = [], write, 1e9
    original, reference_pass.run_passes = reference_pass.run_passes, run_passes
    train_rank(attempt, host, samples, device)


def test_each_layer_ticks_and_only_the_store_excuses(tmp_path):
    one_row = make_layout(micro=14)
    (host,) = tune(tmp_path, JOB, one_row, rank=noting_the_signs_of_life, stop_at=1).hosts
    assert host.signs == [(MODEL.layers, False)] * BATCHES + [True]


def with_a_store_that_fails_at_first(attempt, host, samples, device):
    def write(*arguments):
        if host.reference_batches < 4:
            raise storage.StoreUnavailableError("503")
        original(*arguments)

    original, storage.write, reference_pass.SAVE_SECONDS = storage.write, write, 0
    train_rank(attempt, host, samples, device)


def test_what_an_outage_kept_from_the_store_is_stored_later(tmp_path):
    first = tune(tmp_path, JOB, ONE_PROCESS, rank=with_a_store_that_fails_at_first, stop_at=1)
    assert computed(tune(tmp_path, JOB, ONE_PROCESS, first.last, stop_at=2)) == 0


def with_a_scratch_folder(attempt, host, samples, device):
    """The store is down for every resume."""

    def down(*_):
        raise storage.StoreUnavailableError("503")

    if attempt.checkpoint:
        ReferenceFiles.load, feed.PATIENCE_SECONDS = down, 0
    # A new node takes the first place, and the one that has trained moves to the last.
    scratch = Path(attempt.output, f"node-{dist.get_world_size() - dist.get_rank()}")
    train_rank(attempt.model_copy(update={"scratch": scratch}), host, samples, device)


def test_a_node_that_has_the_whole_reference_needs_no_store(tmp_path, unbroken):
    first = tune(tmp_path, JOB, ONE_PROCESS, rank=with_a_scratch_folder, stop_at=3)
    resumed = tune(tmp_path, JOB, make_layout(dp=2), first.last, rank=with_a_scratch_folder)
    assert computed(resumed) == 0
    assert_same_tuning(resumed.results, unbroken[1].results)
    with pytest.raises(storage.StoreUnavailableError):
        tune(tmp_path, SKIPPING, ONE_PROCESS, first.last, rank=with_a_scratch_folder)


def with_a_garbled_broadcast(attempt, host, samples, device):
    def broadcast(tensor, source):
        original(tensor, source)
        tensor[0] = 1.0 if dist.get_rank() else tensor[0]

    original, dist.broadcast = dist.broadcast, broadcast
    train_rank(attempt, host, samples, device)


def test_garbage_is_neither_used_nor_stored(tmp_path):
    with pytest.raises(CorruptionError, match="the reference's broadcast"):
        tune(tmp_path, JOB, make_layout(dp=2), rank=with_a_garbled_broadcast)
    job = make_tuning_job("dpo", MODEL.model_copy(update={"init_std": 1e39}))
    with pytest.raises(OutlastError, match="starting weights give a log-probability that is not"):
        tune(tmp_path, job, ONE_PROCESS)
    assert not (tmp_path / "reference").exists()
