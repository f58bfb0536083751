from datetime import UTC, datetime

import pytest

from outlast_api.log_lines import LogLine
from outlast_core import storage
from outlast_core.output import logs
from outlast_core.output.logs import GAP, Choice, LogWriter, Source, StoredLogs


@pytest.fixture(autouse=True)
def two_lines_a_part(monkeypatch):
    monkeypatch.setattr(logs, "PART_BYTES", len(line("100")) * 5 // 2)


def writer(name, machine=""):
    return LogWriter(Source(datetime.now(UTC), name, machine))


def line(number):
    time = datetime.fromtimestamp(int(number), UTC)
    return LogLine(time=time, node="any", rank=int(number) % 3, message=number).encode()


def texts(lines):
    return [line.text for line in lines]


def numbers(*bounds):
    return list(map(str, range(*bounds)))


def test_logs_merge_by_time_and_a_reader_gets_each_line_once(store):
    head, node = writer("head"), writer("job-worker-1", "gpu_box.7")
    whole, last, none = StoredLogs(store), StoredLogs(store), StoredLogs(store)

    def print_in_turns(lines):
        for number in lines:
            (node if int(number) % 2 else head).add(line(number))
        head.flush(store)
        node.flush(store)

    print_in_turns(numbers(10))
    assert texts(whole.read()) == numbers(10)
    assert texts(last.read(tail=3)) == numbers(7, 10)
    assert texts(none.read(tail=0)) == []
    print_in_turns(numbers(10, 15))
    for reader in whole, last, none:
        assert texts(reader.read()) == numbers(10, 15)
        assert texts(reader.read()) == []
    for choice in (None, "worker"), ("worker-1", None), ("gpu-box.7", None):
        assert texts(StoredLogs(store, Choice(*choice)).read()) == numbers(1, 15, 2)
    assert texts(StoredLogs(store, Choice("worker-1", "head")).read()) == []
    assert texts(StoredLogs(store, Choice(rank=0)).read(tail=4)) == numbers(3, 15, 3)


def test_a_long_run_keeps_its_start_and_its_end(tmp_path):
    output, head = str(tmp_path), writer("head")
    for number in numbers(300):
        head.add(line(number))
        head.flush(output)
    assert len(storage.names(f"{output}/logs")) == logs.PARTS_STORED
    kept = numbers(300 - 2 * (logs.PARTS_STORED - 1), 300)
    assert texts(StoredLogs(output).read()) == ["0", "1", GAP, *kept]


def test_an_outage_costs_bounded_memory_and_leaves_a_mark(tmp_path):
    output, head = str(tmp_path), writer("head")
    (in_the_way := tmp_path / "logs").touch()
    for number in numbers(100):
        head.add(line(number))
        with pytest.raises(storage.StoreUnavailableError):
            head.flush(output)
    in_the_way.unlink()
    head.flush(output)
    kept = numbers(100 - 2 * (logs.PARTS_IN_MEMORY - 1), 100)
    assert texts(StoredLogs(output).read()) == ["0", "1", GAP, *kept]
