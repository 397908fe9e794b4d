"""Our own conductor process, and the links to it or to external conductors."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable

from coordinator.config.schema import Conductor, Config
from coordinator.core.fleet import RankId
from coordinator.ipc.channel import Channel, Message
from coordinator.ipc.conductor import Agreement, Done, GetStatus, Ping, Resync, SetFleet, Status
from coordinator.ipc.dial import KEY_VARIABLE, Dial, dial
from coordinator.supervisor.child import Child

log = logging.getLogger(__name__)

PING_SECONDS = 2.0
MISSED_PINGS = 3
CALL_SECONDS = 3.0
START_SECONDS = 120.0
FROZEN_DIALS = 3


class ConductorProcess(Child):
    """The conductor that `serve` starts when the settings name no external one."""

    def __init__(self, config: Config) -> None:
        super().__init__("the conductor")
        self.config = config
        self.started_at = time.monotonic()
        self.has_answered = False
        self._lifeline: int | None = None

    async def start(self) -> None:
        settings, logs = self.config.conductor, self.config.logging
        theirs, self._lifeline = os.pipe()
        arguments: list[object] = ["--host", settings.host, "--port", settings.port, "--parent-fd", theirs]
        arguments += ["--log-level", logs.level, "--log-format", logs.format]
        arguments += ["--snapshot-file", settings.snapshot_file] if settings.snapshot_file else []
        arguments += ["--allow-unauthenticated"] if settings.allow_unauthenticated else []
        environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
        environment |= {KEY_VARIABLE: settings.api_key} if settings.api_key else {}
        self.started_at, self.has_answered = time.monotonic(), False
        try:
            await self.spawn("coordinator.conductor", arguments, [theirs], environment)
        finally:
            os.close(theirs)

    def exited(self) -> None:
        self.has_answered = False
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None

    def unresponsive(self) -> None:
        """One that is still starting, perhaps from a large snapshot, is given longer."""
        if self.has_answered or time.monotonic() - self.started_at > START_SECONDS:
            log.error("the conductor is frozen; killing it")
            self.started_at, self.has_answered = time.monotonic(), False
            self.kill()


class ConductorLink:
    """The supervisor's connection to one conductor, which is pinged and dialled again when lost."""

    def __init__(self, url: str, settings: Conductor, process: ConductorProcess | None, dial: Dial) -> None:
        self.url = url
        self.channel: Channel | None = None
        self.is_up = False
        self.was_tried = asyncio.Event()
        self.fleet: SetFleet | None = None
        self.agreement: Agreement | None = None
        self.on_agreement: Callable[[Agreement], None] = lambda agreement: None
        self._settings = settings
        self._process = process
        self._dial = dial

    async def run(self) -> None:
        last_error, failed_dials = None, 0
        while True:
            closed = asyncio.Event()
            try:
                channel = await self._dial(self.url, self._settings, self._receive, closed.set, front_end=False)
            except OSError as error:
                failed_dials += 1
                if self._process is None:
                    self.was_tried.set()
                    if (reason := str(error) or "no answer") != last_error:
                        log.warning("cannot reach the conductor at %s: %s", self.url, last_error := reason)
                elif failed_dials >= FROZEN_DIALS and isinstance(error, TimeoutError):
                    self._process.unresponsive()
                await asyncio.sleep(0.1 if self._process and failed_dials < 100 else 0.5)
                continue
            last_error, failed_dials = None, 0
            try:
                await self._serve(channel, closed)
            finally:
                self.channel, self.is_up, self.agreement = None, False, None
                channel.abort()
            await asyncio.sleep(0.1)

    def _receive(self, message: Message) -> None:
        if isinstance(message, Agreement):
            self.agreement = message
            self.on_agreement(message)

    async def _serve(self, channel: Channel, closed: asyncio.Event) -> None:
        self.channel, self.is_up = channel, True
        if self._process is None:
            log.info("connected to the conductor at %s", self.url)
        else:
            self._process.has_answered = True
        if self.fleet is not None:
            channel.send(self.fleet)
        self.was_tried.set()
        missed = 0
        while missed < MISSED_PINGS:
            try:
                await channel.call(Ping(0), Done, PING_SECONDS)
            except TimeoutError:
                missed, self.is_up = missed + 1, False
                continue
            except ConnectionError:
                return
            missed, self.is_up = 0, True
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(closed.wait(), PING_SECONDS)
        if self._process is not None:
            self._process.unresponsive()


class Conductors:
    """The supervisor's connections to all its conductors, the preferred one first."""

    def __init__(self, settings: Conductor, process: ConductorProcess | None, dial: Dial = dial) -> None:
        self.links = [ConductorLink(url, settings, process, dial) for url in settings.urls]

    @property
    def _channels(self) -> list[Channel]:
        return [link.channel for link in self.links if link.is_up and link.channel is not None]

    def set_fleet(self, fleet: SetFleet) -> None:
        for link in self.links:
            if link.fleet != fleet:
                link.fleet = fleet
                if link.channel is not None:
                    link.channel.send(fleet)

    def send(self, message: Message) -> None:
        for channel in self._channels:
            channel.send(message)

    async def caught_up(self) -> None:
        """Returns when every conductor that is up has read all that was sent before."""
        pings = [channel.call(Ping(0), Done, CALL_SECONDS) for channel in self._channels]
        await asyncio.gather(*pings, return_exceptions=True)

    async def status(self) -> Status | None:
        """From the first that answers, which is the one that the front ends use."""
        for channel in self._channels:
            with contextlib.suppress(OSError):
                return await channel.call(GetStatus(0), Status, CALL_SECONDS)
        return None

    async def resync(self, rank: RankId, replay: bool = True) -> list[Done]:
        calls = [channel.call(Resync(0, rank, replay), Done, CALL_SECONDS) for channel in self._channels]
        return [reply for reply in await asyncio.gather(*calls, return_exceptions=True) if isinstance(reply, Done)]
