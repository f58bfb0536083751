"""Neither heartbeats nor notices may be crowded out of their way by other lines."""

import asyncio
import io
import logging
from types import SimpleNamespace

from outlast_runtime import progress
from outlast_runtime.log_relay import relay
from tests.observability.trackers.fake_head import result


def test_a_burst_of_short_lines_leaves_the_loop_its_turns_and_empty_ones_go(caplog):
    async def lines_between_turns():
        reader, counts = asyncio.StreamReader(), []
        reader.feed_data(b"{}\n" + b"x\n\n \r\n" * 200)
        reader.feed_eof()
        relaying = asyncio.create_task(relay(reader, io.BytesIO()))
        while not relaying.done():
            before = len(caplog.records)
            await asyncio.sleep(0)
            counts.append(len(caplog.records) - before)
        return counts

    caplog.set_level(logging.INFO, "outlast")
    assert max(asyncio.run(lines_between_turns())) <= 8
    assert [each.message for each in caplog.records if each.name == "outlast"] == ["x"] * 200


def test_a_step_is_logged_once_a_minute(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "outlast")
    head, step = progress.Progress(), 0
    head.sources = ["en", "zh"]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: step, time=lambda: 1))
    for step in range(1, 130):
        head.step_done(result(step), 1)
    assert [message.split()[1] for message in caplog.messages] == ["1", "61", "121"]
