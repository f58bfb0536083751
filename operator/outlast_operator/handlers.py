"""kopf's handlers. They only start and wake the jobs' loops.

They are all event handlers: any other kind makes kopf store its own state on the job, and a
timer or a daemon adds a finalizer.
"""

import asyncio
from typing import Any

import aiohttp
import kopf

from outlast_api.crd import plural
from outlast_api.job import GROUP, KINDS, VERSION
from outlast_api.launch import METRICS_PORT
from outlast_operator.identity import JOB_LABEL, KIND_LABEL, Identity, Json
from outlast_operator.job_loop import Context, JobLoop
from outlast_operator.kube import Kube
from outlast_operator.metrics_server import serve_metrics
from outlast_operator.nodes import Node
from outlast_operator.settings import OperatorSettings

LIST_CHUNK = 250
WATCH_SECONDS = 25


class Loops:
    """The running loops, by kind, namespace and name, and then by uid.

    The events of a deleted job may come after those of the next job of its name.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self._running: dict[tuple[str, str, str], dict[str, JobLoop]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def see_job(self, job: Json) -> None:
        identity = Identity.of(job, self.context.key)
        key = identity.kind, identity.namespace, identity.name
        namesakes = self._running.setdefault(key, {})
        if loop := namesakes.get(identity.uid):
            if not loop.knows(job):
                loop.wake()
            return
        namesakes[identity.uid] = JobLoop(self.context, identity)
        task = asyncio.create_task(self._run(key, identity.uid))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, key: tuple[str, str, str], uid: str) -> None:
        await self._running[key][uid].run()
        del self._running[key][uid]
        if not self._running[key]:
            del self._running[key]

    def wake(self, kind: str, namespace: str, name: str) -> None:
        for loop in self._running.get((kind, namespace, name), {}).values():
            loop.wake()

    def see_node(self, name: str, node: Node | None) -> None:
        """None for a Node that is deleted."""
        nodes = self.context.nodes
        before = nodes.pop(name, None)
        if node:
            nodes[name] = node
        if node != before and node and (node.lost or node.notices):
            for namesakes in self._running.values():
                for loop in namesakes.values():
                    if loop.uses(name):
                        loop.wake()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.context.http.close()


@kopf.on.startup(errors=kopf.ErrorsMode.PERMANENT)
async def start(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    settings.posting.enabled = False
    settings.scanning.disabled = True  # so that it needs no right to list CRDs and namespaces
    settings.watching.label_selectors["v1", "pods"] = JOB_LABEL
    settings.watching.chunk_size = LIST_CHUNK
    # A watch may go silent without closing. One that the server does not end in time has.
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + 5
    own: OperatorSettings = memo.settings
    kube = Kube()
    key = await kube.operator_key(own.namespace)
    http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    memo.loops = Loops(Context(own, key, kube, http))
    memo.metrics = await serve_metrics(memo.loops.context.tally, "0.0.0.0", METRICS_PORT)


@kopf.on.cleanup()
async def stop(memo: kopf.Memo, **_: Any) -> None:
    await memo.loops.close()
    await memo.metrics.cleanup()


async def on_job(body: kopf.Body, memo: kopf.Memo, **_: Any) -> None:
    memo.loops.see_job(dict(body))


for _kind in KINDS:
    kopf.on.event(GROUP, VERSION, plural(_kind))(on_job)


@kopf.on.event("v1", "pods")
async def on_pod(body: kopf.Body, memo: kopf.Memo, **_: Any) -> None:
    meta = body.metadata
    memo.loops.context.kube.note_pod(body)
    memo.loops.wake(meta.labels.get(KIND_LABEL), meta.namespace, meta.labels.get(JOB_LABEL))


@kopf.on.event("v1", "nodes")
async def on_node(
    event: kopf.RawEvent, body: kopf.Body, name: str | None, memo: kopf.Memo, **_: Any
) -> None:
    node = Node.of(dict(body), memo.settings.topology_labels)
    memo.loops.see_node(name, None if event["type"] == "DELETED" else node)
