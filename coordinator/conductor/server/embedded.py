"""A conductor that runs in its client's process, and has no port."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from coordinator.conductor.server.link import ClientLink
from coordinator.conductor.server.service import ConductorService
from coordinator.config.schema import Conductor
from coordinator.ipc.channel import Channel
from coordinator.ipc.conductor import Hello, from_conductor


class EmbeddedConductor:
    """The conductor's service behind socket pairs, so that clients use it exactly as they would a separate one."""

    def __init__(self) -> None:
        self._service = ConductorService()
        self._ticking = asyncio.create_task(self._service.run())

    async def dial(
        self,
        url: str,
        settings: Conductor,
        on_message: Callable[[Any], None],
        on_close: Callable[[], None],
        *,
        front_end: bool,
    ) -> Channel:
        loop, service = asyncio.get_running_loop(), self._service
        ours, theirs = socket.socketpair()
        try:
            await loop.create_connection(lambda: ClientLink(None, service.receive, service.link_closed), sock=ours)
            _, channel = await loop.create_connection(
                lambda: Channel(from_conductor, on_message, on_close), sock=theirs
            )
        except BaseException:
            theirs.close()
            raise
        channel.send(Hello(0, None, front_end))
        return channel

    async def close(self) -> None:
        self._ticking.cancel()
        self._service.stop()
        await self._service.ingest.close_all()
        await asyncio.wait([self._ticking])
