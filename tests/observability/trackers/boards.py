"""TensorBoard's own two loaders. Each follows a folder as `tensorboard --logdir` does."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
import tensorboard_data_server
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider
from tensorboard.util.tensor_util import make_ndarray

from outlast_core import storage
from tests.waiting import wait_until


@contextmanager
def python_loader(folder):
    accumulator = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0})

    def curves():
        accumulator.Reload()
        return {
            tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in accumulator.Tensors(tag)]
            for tag in accumulator.Tags()["tensors"]
        }

    yield curves


@contextmanager
def fast_loader(folder):
    with tempfile.NamedTemporaryFile("r") as port_file:
        options = ["--host=127.0.0.1", "--port=0", f"--port-file={port_file.name}", "--reload=1"]
        command = [tensorboard_data_server.server_binary(), f"--logdir={folder}", *options]
        with subprocess.Popen([*command, "--die-after-stdin"], stdin=subprocess.PIPE):
            port = wait_until(Path(port_file.name).read_text, "the fast loader's port")
            address = f"127.0.0.1:{int(port)}"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))

                def curves():
                    runs = provider.read_scalars(
                        RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
                    )
                    run = runs.get(".", {})
                    return {tag: [(p.step, p.value) for p in run[tag]] for tag in run}

                yield curves


def stored_curves(output):
    folder = f"{output}/tensorboard"
    with tempfile.TemporaryDirectory() as copy:
        for name in storage.names(folder):
            Path(copy, name).write_bytes(storage.read(f"{folder}/{name}"))
        with python_loader(copy) as curves:
            return curves()


def assert_tensorboard_agrees(output, steps):
    curves = stored_curves(output)
    for tag, key in ("train/loss", "loss"), ("train/gradient_norm", "gradNorm"):
        assert curves[tag] == [(row["step"], pytest.approx(row[key])) for row in steps]
    return curves
