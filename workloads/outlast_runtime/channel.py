"""Messages over a WebSocket, with a `send` that never waits for a slow or dead peer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from outlast_core.policy.silence import HEARTBEAT_SECONDS
from outlast_runtime.messages import Heartbeat, Message, decode, encode


class Channel:
    def __init__(self, socket: web.WebSocketResponse | aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._sender = asyncio.create_task(self._send_all())

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, message: bytes) -> None:
        self._outbox.put_nowait(message)

    def close(self) -> None:
        """Closes once what was sent before is out."""
        self._outbox.put_nowait(None)

    async def messages(self, silence: float | None = None) -> AsyncIterator[Message]:
        """Ends when the peer is gone, or has been silent for `silence` seconds."""
        with contextlib.suppress(TimeoutError):
            while (frame := await self._socket.receive(silence)).type == aiohttp.WSMsgType.BINARY:
                yield decode(frame.data)

    async def _send_all(self) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await self._next():
                await self._socket.send_bytes(data)
        await self._socket.close()

    async def _next(self) -> bytes | None:
        try:
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                return await self._outbox.get()
        except TimeoutError:
            return encode(Heartbeat())
