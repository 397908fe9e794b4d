"""Opens an authenticated link to a conductor."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import urlsplit

from coordinator.config.schema import Conductor
from coordinator.ipc.channel import Channel
from coordinator.ipc.conductor import MAGIC, Hello, Welcome, from_conductor
from engine_adapters.tls import client_context

DEFAULT_PORT = 13333
KEY_VARIABLE = "KV_CONDUCTOR_API_KEY"
DIAL_SECONDS = 2.0


class Dial(Protocol):
    """Opens a link to a conductor: over the network, as `dial` does, or to one in this process."""

    async def __call__(
        self,
        url: str,
        settings: Conductor,
        on_message: Callable[[Any], None],
        on_close: Callable[[], None],
        *,
        front_end: bool,
    ) -> Channel: ...


async def dial(
    url: str, settings: Conductor, on_message: Callable[[Any], None], on_close: Callable[[], None], *, front_end: bool
) -> Channel:
    """Raises OSError, which includes a timeout and a refused key."""
    address = urlsplit(url)
    tls = client_context(settings.ca_file) if address.scheme == "https" else None
    async with asyncio.timeout(DIAL_SECONDS):
        transport, channel = await asyncio.get_running_loop().create_connection(
            lambda: Channel(from_conductor, on_message, on_close),
            address.hostname or "",
            address.port or DEFAULT_PORT,
            ssl=tls,
        )
    try:
        transport.write(MAGIC)
        welcome = await channel.call(Hello(0, settings.api_key, front_end), Welcome, DIAL_SECONDS)
        if welcome.error:
            raise PermissionError(welcome.error)
    except BaseException:
        channel.abort()
        raise
    return channel
