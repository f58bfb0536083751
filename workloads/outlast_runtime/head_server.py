"""The head's two ports: one for the agents and the operator, and one for metrics."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from outlast_api.launch import HeadSettings
from outlast_api.report import ClusterView, Report
from outlast_observability.metrics import CONTENT_TYPE, Readings, render
from outlast_runtime.channel import Channel


class Head(Protocol):
    settings: HeadSettings

    def report(self, view: ClusterView) -> Report: ...

    def readings(self) -> Readings: ...

    def admits(self, node: str) -> bool: ...

    async def serve_agent(self, node: str, channel: Channel) -> None: ...


@asynccontextmanager
async def serving(head: Head) -> AsyncIterator[None]:
    settings = head.settings
    apps = {settings.control_port: _control_app(head), settings.metrics_port: _metrics_app(head)}
    runners = []
    try:
        for port, app in apps.items():
            runners.append(runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1))
            await runner.setup()
            await web.TCPSite(runner, settings.address, port).start()
        yield
    finally:
        for runner in runners:
            await runner.cleanup()


def _control_app(head: Head) -> web.Application:
    @web.middleware
    async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {head.settings.token}".encode()):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def report(request: web.Request) -> web.Response:
        try:
            view = ClusterView.model_validate_json(await request.read())
        except ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.json_response(text=head.report(view).model_dump_json())

    async def agent(request: web.Request) -> web.WebSocketResponse:
        if not head.admits(node := request.query["node"]):
            raise web.HTTPServiceUnavailable
        socket = web.WebSocketResponse(max_msg_size=0)
        await socket.prepare(request)
        await head.serve_agent(node, Channel(socket))
        return socket

    app = web.Application(middlewares=[require_token])
    app.add_routes([web.post("/report", report), web.get("/agent", agent)])
    return app


def _metrics_app(head: Head) -> web.Application:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=render(head.readings()), headers={"Content-Type": CONTENT_TYPE})

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    return app
