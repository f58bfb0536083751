"""The operator's /metrics."""

from aiohttp import web

from outlast_observability.exposition import CONTENT_TYPE, render
from outlast_operator.tally import Tally


async def serve_metrics(tally: Tally, address: str, port: int) -> web.AppRunner:
    """It serves until the runner's `cleanup`."""

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=render([tally.readings()]), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, address, port).start()
    return runner
