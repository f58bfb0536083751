import asyncio
from functools import partial

import pytest

from outlast_core.output.experience import Experience, read_experience, write_experience
from outlast_core.storage import StoreUnavailableError
from outlast_runtime.totals import Totals


def test_a_new_head_starts_from_all_that_the_old_one_showed(tmp_path):
    live = Experience(head_at_work=True)
    totals = Totals(live, partial(write_experience, str(tmp_path), 1))
    live.lost_seconds["node"] = 3
    assert totals.shown.lost_seconds == {}
    asyncio.run(totals.flush())
    live.lost_seconds["node"] = 4
    assert totals.shown.lost_seconds == {"node": 3}
    assert read_experience(str(tmp_path)) == totals.shown
    asyncio.run(totals.flush(last=True))
    assert read_experience(str(tmp_path)) == Experience(lost_seconds={"node": 4})


def test_counters_still_move_while_the_store_is_down():
    def refuse(_):
        raise StoreUnavailableError("down", False)

    live, now = Experience(), 0
    totals = Totals(live, refuse, clock=lambda: now)
    live.repeated_steps = 2
    with pytest.raises(StoreUnavailableError):
        asyncio.run(totals.flush())
    assert totals.shown.repeated_steps == 0
    now = 31
    assert totals.shown.repeated_steps == 2


def test_the_newest_head_that_left_a_whole_file_counts(tmp_path):
    assert read_experience(str(tmp_path)) == Experience()
    for epoch in 10, 11, 9:
        write_experience(str(tmp_path), epoch, Experience(failures=epoch))
    (tmp_path / "history/totals-epoch-11.json").write_text("{")
    assert read_experience(str(tmp_path)).failures == 10
