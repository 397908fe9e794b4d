"""The front end's links to its conductors, and which of them is in charge."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from coordinator.config.schema import Conductor
from coordinator.core.fleet import RankId
from coordinator.ipc.channel import Channel
from coordinator.ipc.conductor import Done, Layouts, Ping
from coordinator.ipc.dial import Dial

log = logging.getLogger(__name__)

PING_SECONDS = 0.5
SILENCE_SECONDS = 2.0
REDIAL_SECONDS = 0.2
FAIL_BACK_SECONDS = 10.0
"""A conductor that has come back needs time to rebuild its index before it displaces a working standby."""


class LinkState:
    """What is known of the link to one conductor."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.channel: Channel | None = None
        self.layouts: dict[str, list[tuple[str, int]]] = {}
        self.serving: dict[str, list[RankId]] = {}
        self.admits_claims = False
        self.heard_at = 0.0
        self.preferred_from = 0.0


class ConductorLinks:
    """Keeps a link open to every configured conductor, and uses the first that is healthy."""

    def __init__(
        self, on_message: Callable[[Any], None], on_switch: Callable[[Channel | None], None], dial: Dial
    ) -> None:
        """`on_switch` is given the channel that was in charge until now."""
        self.channel: Channel | None = None
        self.layouts: dict[str, list[tuple[str, int]]] = {}
        self.serving: dict[str, list[RankId]] = {}
        self.admits_claims = False
        self.on_chosen: Callable[[], None] = lambda: None
        """Called whenever the conductor in charge, or what it can do, may have changed."""
        self._on_message = on_message
        self._on_switch = on_switch
        self._dial = dial
        self._settings = Conductor()
        self._closed = False
        self._links: list[LinkState] = []
        self._tasks: list[asyncio.Task[None]] = []

    def configure(self, settings: Conductor) -> None:
        if settings == self._settings:
            return
        for task in self._tasks:
            task.cancel()
        self._settings = settings
        self._links = [LinkState(url) for url in settings.urls]
        self._tasks = [asyncio.create_task(self._keep(link)) for link in self._links]

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep(self, link: LinkState) -> None:
        last_error = ""
        while True:
            try:
                await self._use(link)
            except OSError as error:
                if (text := str(error) or "no answer") != last_error:
                    # Refusal is expected while a conductor is starting.
                    quiet = isinstance(error, ConnectionRefusedError) and not link.heard_at
                    log.log(logging.DEBUG if quiet else logging.WARNING, "conductor %s: %s", link.url, text)
                last_error = text
            await asyncio.sleep(REDIAL_SECONDS)

    async def _use(self, link: LinkState) -> None:
        def receive(message: Any) -> None:
            link.heard_at = time.monotonic()
            if isinstance(message, Layouts):
                link.layouts, link.serving = message.models, message.serving
                link.admits_claims = message.admits_claims
                self._choose()
            elif link.channel is self.channel:
                self._on_message(message)

        channel = await self._dial(link.url, self._settings, receive, self._choose, front_end=True)
        link.preferred_from = time.monotonic() + (FAIL_BACK_SECONDS if link.heard_at else 0)
        link.channel = channel
        try:
            while True:
                self._choose()
                asked_at = time.monotonic()
                try:
                    await channel.call(Ping(0), Done, SILENCE_SECONDS)
                    link.heard_at = time.monotonic()
                except TimeoutError:
                    # If it was this process that stalled, the answer is waiting to be read.
                    stalled_here = time.monotonic() - asked_at > SILENCE_SECONDS + PING_SECONDS
                    if link.heard_at < asked_at and not stalled_here:
                        raise
                await asyncio.sleep(PING_SECONDS)
        finally:
            link.channel, link.admits_claims = None, False
            channel.abort()
            self._choose()

    def _choose(self) -> None:
        now = time.monotonic()
        healthy = [link for link in self._links if link.channel is not None and link.channel.is_open]
        settled = [link for link in healthy if link.preferred_from <= now or link.channel is self.channel]
        chosen = next(iter(settled or healthy), None)
        self.layouts, self.serving = (chosen.layouts, chosen.serving) if chosen else ({}, {})
        self.admits_claims = chosen is not None and chosen.admits_claims
        previous, self.channel = self.channel, chosen.channel if chosen else None
        if self.channel is not previous:
            if chosen:
                log.info("placing requests with conductor %s", chosen.url)
            elif not self._closed:
                log.warning("no conductor is answering; routing by this front end's own load")
            self._on_switch(previous)
        self.on_chosen()
