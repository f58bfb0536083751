"""Does on one machine what the operator does on a cluster: starts the head and the nodes."""

import contextlib
import http.client
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from types import TracebackType
from typing import Self

from outlast_api import launch
from outlast_api.errors import InputError, OutlastError
from outlast_api.job import Job
from outlast_api.log_lines import readable_end
from outlast_api.report import ENDED, ClusterView, Report
from outlast_api.status import FINAL_PHASES
from outlast_observability.trackers.job_trackers import FINAL_SECONDS
from outlast_runtime import processes

_LOOPBACK = "127.0.0.1"
_SHARED_MEMORY = Path("/dev/shm")
_MAX_WORKERS = 128
# Replacements that may come up without a finished step in between.
_RESTARTS = 5
# How long a process that has been heard from may be silent, before it is taken for frozen.
_HEAD_SILENCE_SECONDS = 30.0
_NODE_SILENCE_SECONDS = 10.0
_REJOIN_SECONDS = 120.0
_START_SECONDS = 300.0
_REPORT_TIMEOUT_SECONDS = 5.0
_EXIT_SECONDS = 5.0
_QUOTED_LINES = 30


class LocalClusterError(OutlastError):
    """The job's processes keep dying. The message ends with the last one's log."""


class LocalCluster:
    """A node that dies is replaced only if the job cannot go on without it."""

    def __init__(
        self, job: Job, metrics_port: int | None = None, parent_output: str | None = None
    ) -> None:
        self._nodes_spec = nodes = job.spec.nodes
        self._places = nodes.count + nodes.spares
        if self._places * nodes.workers > _MAX_WORKERS:
            raise InputError(
                f"spec.nodes: {self._places} nodes of {nodes.workers} workers are more than the "
                f"{_MAX_WORKERS} workers that `outlast run` starts on one machine"
            )
        self._gpus = _visible_gpus(self._places * nodes.gpus_per_node)
        control_port, self.metrics_port, ray_port = _free_ports(0, metrics_port or 0, 0)
        self._head_settings = launch.HeadSettings(
            token=secrets.token_hex(32),
            address=_LOOPBACK,
            job=job.model_dump_json(),
            job_name=job.metadata.name,
            parent_output=parent_output,
            nodes_since=time.time(),
            control_port=control_port,
            metrics_port=self.metrics_port,
            ray_port=ray_port,
        )
        self._url = f"http://{_LOOPBACK}:{control_port}"
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._nodes: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self._deadlines: dict[str, float] = {}
        self._heard: set[str] = set()
        self._nodes_started = self._restarts = self._reference_pairs = 0
        self._highest_step, self._session = 0, ""
        self._checkpoint_seen: int | None = None
        self._ended = self._final = self.keep_logs = False

    def __enter__(self) -> Self:
        # Not below TMPDIR, which can be too long for the path of a socket.
        self._folder = Path(tempfile.mkdtemp(prefix="outlast-", dir="/tmp"))
        self._start_head()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if self._ended:
                self._let_exit()
        finally:
            processes.kill(self._head)
            self._remove_nodes()
            if not self.keep_logs:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _let_exit(self) -> None:
        # They store the end of their logs. A node that has no log yet need not be waited for.
        heard = [child for name, child in self._nodes.values() if name in self._heard]
        processes.terminate([self._head, *heard], _EXIT_SECONDS)
        if self._final:
            # The head may wait for a slow tracker, which must hold no GPU.
            self._remove_nodes()
            processes.terminate([self._head], FINAL_SECONDS + _EXIT_SECONDS)

    def _remove_nodes(self) -> None:
        for _, process in self._nodes.values():
            processes.kill(process)
        for folder in map(self._snapshot_folder, self._nodes):
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def log_folder(self) -> Path:
        return self._folder

    def poll(self, suspend: bool = False) -> Report | None:
        """Starts what is missing and returns the head's report, or None if it does not answer."""
        if self._head.poll() is not None or time.monotonic() > self._deadlines["head"]:
            processes.kill(self._head)
            self._count_restart("head")
            self._start_head()
        if not (report := self._ask(suspend)):
            return None
        self._note_who_is_heard(report)
        self._ended, self._final = report.phase in ENDED, report.phase in FINAL_PHASES
        if report.step > self._highest_step:
            self._highest_step, self._restarts = report.step, 0
        if report.reference_pairs > self._reference_pairs:
            self._reference_pairs, self._restarts = report.reference_pairs, 0
        self._checkpoint_seen = report.checkpoint_step or self._checkpoint_seen
        if report.phase not in ENDED and report.reason == "WaitingForNodes":
            self._end_useless_nodes(report)
            self._start_missing_nodes()
        return report

    def _note_who_is_heard(self, report: Report) -> None:
        now = time.monotonic()
        # Nodes cannot join a new head until it has read the output and started Ray.
        joining = [name for name, _ in self._nodes.values() if report.session != self._session]
        self._session = report.session
        self._heard.update(report.connected)
        self._deadlines |= dict.fromkeys(joining, now + _REJOIN_SECONDS)
        self._deadlines |= dict.fromkeys(report.connected, now + _NODE_SILENCE_SECONDS)
        self._deadlines["head"] = now + _HEAD_SILENCE_SECONDS

    def _end_useless_nodes(self, report: Report) -> None:
        quarantined = {each.machine for each in report.quarantined}
        # At its start a job also waits for nodes that it could do without.
        if report.phase == "Pending" and self._places - len(quarantined) >= self._nodes_spec.min:
            quarantined.clear()
        for name, process in self._nodes.values():
            if time.monotonic() > self._deadlines[name]:
                processes.kill(process)
            elif name in quarantined:
                # It hands over its snapshots first.
                process.terminate()

    def _ask(self, suspend: bool) -> Report | None:
        nodes = self._nodes_spec
        request = urllib.request.Request(
            f"{self._url}/report",
            ClusterView(count=nodes.count, min=nodes.min, suspend=suspend)
            .model_dump_json()
            .encode(),
            {"Authorization": f"Bearer {self._head_settings.token}"},
        )
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            self._http.open(request, timeout=_REPORT_TIMEOUT_SECONDS) as answer,
        ):
            return Report.model_validate_json(answer.read())
        return None

    def _snapshot_folder(self, place: int) -> Path:
        return _SHARED_MEMORY / f"{self._folder.name}-{place}"

    def _start_head(self) -> None:
        settings = self._head_settings.model_copy(update={"checkpoint_seen": self._checkpoint_seen})
        self._head = self._spawn("head", launch.SUPERVISOR_MODULE, settings.to_environment())

    def _start_missing_nodes(self) -> None:
        dead = [name for name, process in self._nodes.values() if process.poll() is not None]
        if dead:
            self._count_restart(dead[-1])
        for place in range(self._places):
            if place not in self._nodes or self._nodes[place][0] in dead:
                self._start_node(place)

    def _start_node(self, place: int) -> None:
        self._nodes_started += 1
        name = f"node-{self._nodes_started}"
        environment = launch.NodeSettings(
            token=self._head_settings.token,
            address=_LOOPBACK,
            job_name=self._head_settings.job_name,
            node=name,
            machine=name,
            supervisor=self._url,
            snapshot_folder=str(self._snapshot_folder(place)),
            colocated=self._nodes_spec.count,
        ).to_environment()
        if gpus := self._nodes_spec.gpus_per_node:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[place * gpus :][:gpus])
        self._nodes[place] = name, self._spawn(name, launch.AGENT_MODULE, environment)

    def _spawn(
        self, name: str, module: str, environment: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        environment |= {
            "TMPDIR": str(self._folder),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
        self._deadlines[name] = time.monotonic() + _START_SECONDS
        with (self._folder / f"{name}.log").open("ab") as log:
            return processes.spawn(module, environment, log)

    def _count_restart(self, name: str) -> None:
        self._restarts += 1
        if self._restarts > _RESTARTS:
            printed = (self._folder / f"{name}.log").read_text(errors="replace").strip()
            log = readable_end("\n".join(printed.split("\n")[-_QUOTED_LINES:])).splitlines()
            ending = [f"{name} keeps dying. Its log ends:", *log[-_QUOTED_LINES:]]
            raise LocalClusterError("\n".join(ending))


def _free_ports(*wanted: int) -> list[int]:
    with contextlib.ExitStack() as held:
        try:
            sockets = [held.enter_context(socket.create_server((_LOOPBACK, p))) for p in wanted]
        except OSError as error:
            raise InputError(f"--metrics-port: {error.strerror}") from None
        return [listener.getsockname()[1] for listener in sockets]


def _visible_gpus(needed: int) -> list[str]:
    if not needed:
        return []
    gpus = []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    elif shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        gpus = answer.stdout.split() if answer.returncode == 0 else []
    if len(gpus) < needed:
        raise InputError(
            f"spec.nodes: the job needs {needed} GPUs, and this machine has {len(gpus)}. "
            "Ask for fewer, or train on CPUs with --set spec.nodes.gpusPerNode=0."
        )
    return gpus
