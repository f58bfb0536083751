import math
import shutil

import pytest

from outlast_core import storage
from outlast_core.output.history import read_history
from outlast_observability.trackers import event_files, points
from outlast_observability.trackers.event_files import EventFiles
from outlast_observability.trackers.follower import Follower
from outlast_observability.trackers.points import Position
from tests.observability.trackers import boards
from tests.observability.trackers.fake_head import FakeHead, ended
from tests.waiting import wait_until


def written(head, output, epoch=1):
    files = EventFiles(str(output), epoch)
    head.catch_up(files, files.open())
    return boards.assert_tensorboard_agrees(output, read_history(str(output)))


def raw_steps(head, tag):
    every = (point for part in head.points.after(Position()) for point in part)
    return [point.position.step for point in every if tag in point.values]


@pytest.mark.parametrize("loader", [boards.python_loader, boards.fast_loader])
def test_a_live_tensorboard_shows_each_step_as_last_taken(loader, tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "LOCAL_FILE_BYTES", 3000)
    head, files = FakeHead(tmp_path), EventFiles(str(tmp_path), 1)
    head.take(1, 1, 3)
    done = head.catch_up(files, files.open())
    with loader(tmp_path / "tensorboard") as curves:
        # The file grows, further files follow, and the job rolls back.
        for attempt, first, last in (1, 4, 4), (1, 5, 40), (2, 20, 25):
            head.take(attempt, first, last)
            done = head.catch_up(files, done)
            losses = [(row["step"], row["loss"]) for row in read_history(str(tmp_path))]
            wait_until(lambda want=losses: curves().get("train/loss") == want, "the steps", 30)
        layer = curves()["gradient_norm_by_layer/007"]
    assert layer == [(step, 1 if step < 20 else 2) for step in range(1, 26)]


def test_every_value_has_its_tag(tmp_path):
    head = FakeHead(tmp_path)
    bits = {"validation_bits_per_byte": 2.0, "validation_bits_per_byte_by_source": {"en": 1.5}}
    head.take(1, 1, 1, validation_loss=1e300, reward_margin=-2.0, **bits)
    assert {tag: value for tag, [(_, value)] in written(head, tmp_path).items()} == {
        "train/loss": 1.125,
        "train/gradient_norm": 1.0,
        "train/learning_rate": 0.5,
        "train/reward_margin": -2.0,
        "validation/loss": math.inf,
        "validation/bits_per_byte": 2.0,
        "bits_per_byte_by_source/en": 1.5,
        "loss_by_source/中文": 2.5,
        "gradient_norm_by_layer/embedding": 0.5,
        "gradient_norm_by_layer/007": 1.0,
        "seconds_by_phase/passes": 0.25,
        "run/total_tokens": 10,
        "run/nodes": 2,
    }


@pytest.mark.parametrize(
    "damage",
    [lambda b: b, lambda b: b[:-7], lambda b: b[:5], lambda b: b + bytes(64), None],
    ids=["whole", "torn", "torn-at-once", "zeros", "deleted"],
)
def test_a_new_head_fills_in_what_a_killed_one_left_out(damage, tmp_path):
    killed = FakeHead(tmp_path)
    killed.take(1, 1, 10)
    written(killed, tmp_path)
    killed.take(1, 11, 12)
    killed.take(2, 12, 20)
    (file,) = (tmp_path / "tensorboard").iterdir()
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        shutil.rmtree(file.parent)
    head = FakeHead(tmp_path, epoch=2)
    head.take(3, 18, 30)
    files = EventFiles(str(tmp_path), 2)
    head.catch_up(files, files.open())
    assert len(written(head, tmp_path, epoch=2)["train/loss"]) == 30
    assert raw_steps(killed, "train/loss")[-1] == 20


def test_a_store_without_append_gets_small_files(s3, monkeypatch):
    monkeypatch.setattr(event_files, "REMOTE_FILE_BYTES", 3000)
    head, files = FakeHead(s3), EventFiles(s3, 1)
    done = files.open()
    for first in 1, 8, 15, 22:
        head.take(1, first, first + 6)
        done = head.catch_up(files, done)
    assert EventFiles(s3, 2).open() == Position(1, 1, 28)
    boards.assert_tensorboard_agrees(s3, read_history(s3))
    names = storage.names(f"{s3}/tensorboard")
    assert len(names) > 1
    assert all(len(storage.read(f"{s3}/tensorboard/{name}")) < 3500 for name in names)


def test_a_folder_that_cannot_be_written_gives_one_warning_and_no_gap(tmp_path, monkeypatch):
    head, files, warnings, tries = FakeHead(tmp_path), EventFiles(str(tmp_path), 1), [], []
    monkeypatch.setattr(files, "close", lambda real=files.close: tries.append(real()))
    (tmp_path / "tensorboard").touch()
    head.take(1, 1, 5)
    follower = Follower(files, head.points, 0.01, warnings.append)
    follower.start()
    wait_until(lambda: len(tries) > 2, "some tries")
    (tmp_path / "tensorboard").unlink()
    head.take(1, 6, 9)
    ended(follower)
    assert len(warnings) == 1
    boards.assert_tensorboard_agrees(tmp_path, read_history(str(tmp_path)))


def test_details_are_thinned_but_kept_at_a_spike_a_restart_and_the_end(tmp_path):
    head = FakeHead(tmp_path, steps=10 * points.DETAILED_STEPS)
    head.take(1, 1, 24)
    head.take(1, 25, 25, grad_norm=9.0)
    head.take(2, 26, 60, time=0.0)
    head.take(2, 10 * points.DETAILED_STEPS, 10 * points.DETAILED_STEPS, time=0.0)
    assert raw_steps(head, "gradient_norm_by_layer/007") == [1, 11, 21, 25, 26, 100_000]


def test_only_the_newest_details_wait_for_a_tracker(tmp_path):
    head = FakeHead(tmp_path)
    head.take(1, 1, points.DETAILS_KEPT + 20)
    assert raw_steps(head, "train/loss")[0] == 1
    assert raw_steps(head, "gradient_norm_by_layer/007")[0] == 21
