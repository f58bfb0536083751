"""The head's two ports: one for the agents and the operator, and one for metrics."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from aiohttp import web
from pydantic import ValidationError

from outlast_api.launch import HeadSettings
from outlast_api.report import ClusterView, Report
from outlast_observability.exposition import CONTENT_TYPE, render
from outlast_observability.metrics import JOB_LABELS, Readings
from outlast_runtime.channel import Channel
from outlast_runtime.http_service import guarded_app, listening


class Head(Protocol):
    settings: HeadSettings

    def report(self, view: ClusterView) -> Report: ...

    def readings(self) -> list[Readings]: ...

    def admits(self, node: str) -> bool: ...

    async def serve_agent(self, node: str, channel: Channel) -> None: ...


@asynccontextmanager
async def serving(head: Head) -> AsyncIterator[None]:
    settings = head.settings
    async with (
        listening(_control_app(head), settings.address, settings.control_port),
        listening(_metrics_app(head), settings.address, settings.metrics_port),
    ):
        yield


def _control_app(head: Head) -> web.Application:
    async def report(request: web.Request) -> web.Response:
        try:
            view = ClusterView.model_validate_json(await request.read())
        except ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.json_response(text=head.report(view).model_dump_json())

    async def echo(request: web.Request) -> web.Response:
        return web.Response(body=await request.read())

    async def agent(request: web.Request) -> web.WebSocketResponse:
        if not head.admits(node := request.query["node"]):
            raise web.HTTPServiceUnavailable
        socket = web.WebSocketResponse(max_msg_size=0)
        await socket.prepare(request)
        await head.serve_agent(node, Channel(socket))
        return socket

    app = guarded_app(head.settings.token)
    app.add_routes([web.post("/report", report), web.post("/echo", echo), web.get("/agent", agent)])
    return app


def _metrics_app(head: Head) -> web.Application:
    job = json.loads(head.settings.job)
    names = head.settings.namespace, job["kind"], job["metadata"]["name"]
    labels = dict(zip(JOB_LABELS, names, strict=True))

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=render(head.readings(), labels), headers={"Content-Type": CONTENT_TYPE}
        )

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    return app
