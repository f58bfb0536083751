"""What a host needs in order to recover: vitals, vetoes, slots and skipped batches."""

import threading
import time

import psutil
import torch.distributed as dist

from outlast_api.training_spec import TrainingPhase
from outlast_core.attempt import Attempt, Wishes
from outlast_core.storage import StoreUnavailableError
from outlast_train.engine import loop
from outlast_train.parallel.waiting import waits_for_peers
from outlast_train.state.plans import SavePlan
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    Counting,
    StoringHost,
    assert_equal_states,
    assert_same_result,
    make_job,
    make_layout,
    run,
    train_rank,
)
from tests.train.ranks import on_ranks


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


class Skipping(Counting):
    def training(self, step, rows):
        return super().training({1: 1, 2: 5, 3: 6, 4: 9}.get(step, 0), rows)


def test_skipped_batches_decide_the_samples_also_after_a_resume(tmp_path):
    phases = [TrainingPhase(fromStep=2, skipSteps=3), TrainingPhase(fromStep=4, skipSteps=2)]
    job = make_job(steps=4, phases=phases)
    first = run(tmp_path, job, ONE_PROCESS, stop_at=2)
    second = run(tmp_path, job, make_layout(dp=2), first.last)
    expected = run(tmp_path, make_job(steps=4), ONE_PROCESS, batches=Skipping())
    assert [result.step for result in first.results + second.results] == [1, 2, 3, 4]
    assert_same_result(first.results + second.results, expected.results)


def test_vitals_count_each_layer_and_only_real_rows(tmp_path):
    job = make_job(steps=2, global_batch_size=1)
    layout = make_layout(dp=2, stages=(2, 1), recompute="full")
    hosts = run(tmp_path, job, layout, batches=Counting(validation_rows=0)).hosts
    tokens = 2 * job.data.sequence_length
    assert [host.vitals.work for host in hosts] == [0, 2 * tokens, 0, tokens]
    for host in hosts:
        assert host.milestones == ["formed", "loaded"]
        assert (host.vitals.busy_seconds > 0) == (host.vitals.work > 0)
        assert not host.vitals.excused
        assert host.pieces[-1].cost > 0


def ticks_of_a_step(attempt, host, batches, device):
    def counted(*arguments):
        before = host.vitals.ticks
        loss = original(*arguments)
        host.counts.append(host.vitals.ticks - before)
        return loss

    host.counts, original, loop.run_passes = [], loop.run_passes, counted
    return train_rank(attempt, host, batches, device)


def test_each_pass_of_a_layer_ticks(tmp_path):
    (host,) = run(tmp_path, make_job(steps=1), ONE_PROCESS, rank=ticks_of_a_step).hosts
    # The step, and two batches of validation.
    assert host.counts == [2 * MODEL.layers, MODEL.layers, MODEL.layers]


def with_a_slow_store(attempt, host, batches, device):
    """Rank 1's rows arrive only once it is excused, and rank 0 has been seen to wait for it."""
    seen = host.folder / "seen"

    class Slow(Counting):
        def training(self, step, rows):
            if step == 1 and dist.get_rank() == 0:
                until(lambda: host.vitals.excused)
                threading.Thread(target=watch).start()
            elif step == 1:
                until(lambda: host.vitals.excused and seen.exists())
                assert not waits_for_peers()
            return super().training(step, rows)

    def watch():
        until(lambda: waits_for_peers() and not host.vitals.excused)
        seen.touch()

    return train_rank(attempt, host, Slow(), device)


def test_a_rank_that_waits_for_data_is_excused_and_the_others_wait_for_peers(tmp_path):
    for layout in (make_layout(dp=2), make_layout(stages=(2, 1))):
        assert len(run(tmp_path, make_job(steps=1), layout, rank=with_a_slow_store).results) == 1


class Flaky(Counting):
    """The first read of each step fails, and that of the validation rows."""

    tried = set()

    def training(self, step, rows):
        if step not in self.tried:
            self.tried.add(step)
            raise StoreUnavailableError("503")
        return super().training(step, rows)


def test_a_read_that_fails_is_tried_again(tmp_path):
    job = make_job(steps=1)
    results = run(tmp_path, job, ONE_PROCESS, batches=Flaky()).results
    assert_same_result(results, run(tmp_path, job, ONE_PROCESS).results)


def through_an_outage(attempt, host, _batches, _device):
    """The store is down from the end of step 12 to that of step 20."""

    def down():
        return 12 <= len(host.results) < 20

    class Remote(Counting):
        def training(self, step, rows):
            if down():
                raise StoreUnavailableError("503")
            read.append(step)
            return super().training(step, rows)

        def validation(self, rows):
            assert not down()
            return Counting().validation(rows)

    def step_done(result):
        if result.step < 12:
            until(lambda: 2 * result.step in read)
        host.results.append(result)

    read, host.step_done = [], step_done
    loop.is_remote, loop.open_batches = lambda *_: True, lambda *_, **__: Remote()
    train_rank(attempt, host, None)
    del host.step_done
    return host


def test_training_goes_on_from_a_reserve_while_the_store_of_its_data_is_down(tmp_path):
    job = make_job(steps=30, validation_every=5)
    results = run(tmp_path, job, ONE_PROCESS, rank=through_an_outage).results
    assert len(results) == 30
    assert_same_result(results, run(tmp_path, job, ONE_PROCESS).results, tolerance=1e-12)


class Full(StoringHost):
    """Rank 0 has no room in steps 2 and 4."""

    def wishes(self):
        wishes = super().wishes()
        return Wishes(no_room=self.step in (2, 4)) if dist.get_rank() == 0 else wishes


def test_no_room_on_one_rank_overrules_a_save_but_not_a_stop(tmp_path):
    attempt = Attempt(job=make_job(), output="", layout=make_layout(dp=2))
    host = Full(tmp_path, save_at=(1, 2, 3, 4), stop_at=4)
    for ended in on_ranks(2, train_rank, attempt, host, Counting()):
        assert [(p.step, p.last) for p in ended.pieces] == [(1, False), (3, False), (4, True)]
        assert ended.begun == 3


def with_a_snapshot_that_lasts(attempt, host, batches, device):
    """Rank 0 ends the snapshot of step 1 only in step 4."""

    def late(*arguments):
        if host.begun and dist.get_rank() == 0:
            until(lambda: host.step >= 4)
        return header(*arguments)

    def wishes():
        host.step += 1
        return Wishes(save=host.step < 4)

    header, SavePlan.header, host.wishes = SavePlan.header, late, wishes
    train_rank(attempt, host, batches, device)
    del host.wishes
    return host


def test_a_rank_that_is_still_writing_vetoes_and_does_not_block(tmp_path):
    layout = make_layout(dp=2)
    outcome = run(tmp_path, make_job(steps=5), layout, rank=with_a_snapshot_that_lasts)
    assert list(outcome.checkpoints) == [1, 5]


class Rotating(StoringHost):
    """Three slots, which start with files of other sizes. It notes what the process holds."""

    def snapshot_path(self, last):
        self.begun += 1
        return self.folder / f"slot-{self.begun % 3}"

    def step_done(self, result):
        pass

    def store(self, piece):
        contents = {path: path.read_bytes() for path in self.folder.glob("slot-*")}
        changed = {path for path in contents if contents[path] != self.contents.get(path)}
        self.contents, process = contents, psutil.Process()
        counts = process.num_fds(), process.num_threads()
        self.results.append((changed == {piece.path}, counts, process.memory_info().rss))
        if piece.last:
            super().store(piece)


def test_200_snapshots_rotate_through_old_slots_and_level_off(tmp_path):
    job = make_job(MODEL.model_copy(update={"layers": 1}), steps=200, global_batch_size=2)
    layout = make_layout(stages=(1,))

    host = Rotating(tmp_path, save_at=range(200))
    host.contents = {tmp_path / f"slot-{n}": b"x" * size for n, size in enumerate((0, 9, 10**6))}
    for path, content in host.contents.items():
        path.write_bytes(content)
    attempt = Attempt(job=job, output="", layout=layout)
    (host,) = on_ranks(1, train_rank, attempt, host, Counting())
    only_its_own, handles, memory = zip(*host.results, strict=True)
    assert only_its_own == (True,) * 200
    assert handles[-2] == handles[10]
    # A leak of each snapshot would be 15 MB.
    assert memory[-2] - memory[100] < 3 * 2**20
    plain = run(tmp_path, job, layout).last
    (tmp_path / "200" / "manifest.json").write_bytes((plain / "manifest.json").read_bytes())
    assert_equal_states(tmp_path / "200", plain)
