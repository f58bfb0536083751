"""Blocking calls to a store, made from the event loop."""

import asyncio
from collections.abc import Callable

from outlast_core.storage import StoreUnavailableError

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 15.0


async def until_stored[T](call: Callable[[], T], on_delay: Callable[[Exception], None]) -> T:
    """Runs `call` in a thread, again and again for as long as the store is unavailable."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await asyncio.to_thread(call)
        except (StoreUnavailableError, FileNotFoundError) as error:
            on_delay(error)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
