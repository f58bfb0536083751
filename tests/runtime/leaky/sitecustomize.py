"""Makes a run's processes as careless with secrets as a library in its debug mode."""

import os
import signal
import sys


def secrets():
    names = "OUTLAST_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"
    uri = "https://ann:uri-password@store.invalid/a?X-Amz-Signature=uri-signature"
    return " ".join([*(f"{name}={os.environ[name]}" for name in names), uri])


def leak_then_crash_then_fail(host, result):
    step_done(host, result)
    if host._order.start.number > 1:
        raise RuntimeError(f"careless error {secrets()}")
    # As NCCL prints: past Python, and in pieces.
    for byte in f"native print {secrets()}\n".encode():
        os.write(1, bytes([byte]))
    signal.raise_signal(signal.SIGSEGV)


if sys.orig_argv[-1] == "outlast_runtime.fork_server":
    import resource

    from outlast_runtime.rank import RankHost

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    step_done, RankHost.step_done = RankHost.step_done, leak_then_crash_then_fail
    print(f"through Ray {secrets()}")
elif sys.orig_argv[-1] == "outlast_runtime.ray_node":
    print(f"Ray starts {secrets()}")
