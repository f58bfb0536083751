import asyncio
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from outlast_runtime import messages, node_workers, rank
from outlast_runtime.nccl_probe import probe_transport, transport_in


def log_of(*lines):
    return "".join(f"host:7:9 [0] NCCL INFO {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("lines", "transport"),
    [
        (["NET/IB : Using [0]mlx5_0:1/IB", "Using network IB"], "NCCL/IB"),
        (["NET/IB : No device found.", "Using network Socket"], "NCCL/Socket"),
        (["NET/OFI Selected provider is efa, fabric", "Using network Libfabric"], "NCCL/Libfabric"),
        (["NET/OFI Selected Provider is tcp", "Using network AWS Libfabric"], "NCCL/Libfabric/tcp"),
        (["NET/OFI Selected provider is tcp", "Using network IB"], "NCCL/IB"),
        (["Bootstrap: Using lo:127.0.0.1<0>"], None),
    ],
)
def test_the_log_names_the_network(lines, transport):
    assert transport_in(log_of(*lines)) == transport


def test_a_probe_leaves_the_users_log_alone_and_shows_why_it_found_sockets(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG_FILE": str(tmp_path / "mine"), "NCCL_NET": "x"})

    def start():
        lines = log_of("NET/IB : No device found.", "Using network Socket")
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(lines)

    assert probe_transport(start) == "NCCL/Socket"
    assert "No device found" in capsys.readouterr().out
    assert os.environ["NCCL_NET"] == "x"
    assert not (tmp_path / "mine").exists()


def test_only_the_first_self_test_waits_for_nccl_and_each_reports_its_network(monkeypatch):
    monkeypatch.setattr(rank, "probe_transport", probe := Mock(return_value="NCCL/IB"))
    for name in "torch", "check_arithmetic":
        monkeypatch.setattr(rank, name, Mock())
    for name in "RaySettings", "new_folder":
        monkeypatch.setattr(node_workers, name, Mock())
    reported = []
    node = node_workers.NodeWorkers(Mock(), Mock(), reported.append, Mock())
    node.workers = [worker := node_workers.Worker(Mock(), Mock(), Mock())]
    pipe = Mock(send_bytes=lambda data: node._receive(worker, messages.decode(data)))

    def examine(order):
        settings = Mock(gpu_index=0)
        asyncio.get_running_loop().call_soon(rank.run_self_test, order, settings, pipe)

    worker.send = examine
    assert [asyncio.run(node.self_test()) for _ in range(3)] == [None] * 3
    assert reported == [messages.Probed(transport="NCCL/IB")] * 3
    assert probe.call_count == 1
