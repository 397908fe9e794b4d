"""The front-end processes and our links to them."""

import asyncio
import contextlib
import copy
import itertools
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from coordinator.config.schema import Listen
from coordinator.core.fleet import RankId
from coordinator.core.records import MetricFamily, RankActivity
from coordinator.ipc.channel import Call, Channel, Message, Reply
from coordinator.ipc.front_end import Configure, GetMetrics, Heartbeat, Listening, Metrics, SearchModels, from_front_end
from coordinator.process.listening import shared_sockets
from coordinator.supervisor.child import Child
from coordinator.supervisor.totals import add_families, cumulative, only_of
from engine_adapters.discovery.addresses import host_port

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Reply)

MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(8 << 20)}
"""Without them, glibc keeps the memory of large bodies after their requests have ended."""
CALL_SECONDS = 3.0
CHECK_SECONDS = 1.0
HEARTBEAT_CHECK_SECONDS = 0.05
SILENT_CHECKS = 5
"""After this many checks with no heartbeat, a front end no longer counts as listening."""
FROZEN_CHECKS = 30
START_CHECKS = 180
METRICS_CHECKS = 5
MAX_FAILED_STARTS = 3


class FrontEndProcess(Child):
    """One front-end child, with its link and what it last reported."""

    def __init__(self, index: int, front_ends: "FrontEnds") -> None:
        super().__init__(f"front end {index}")
        self.index = index
        self.channel: Channel | None = None
        self.listening = False
        self.has_conductor = False
        self.activity: list[RankActivity] = []
        self.waiting: dict[str, int] = {}
        """By model, its requests that wait for a hold to end or for an instance."""
        self.families: list[MetricFamily] = []
        self.quiet_checks = 0
        self.heartbeats = 0
        self.sockets: list[socket.socket] = []
        """Its share of the inference port. They outlive its restarts."""
        self._front_ends = front_ends

    @property
    def is_answering(self) -> bool:
        return self.listening and self.quiet_checks <= SILENT_CHECKS

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            _, self.channel = await asyncio.get_running_loop().create_connection(
                lambda: Channel(from_front_end, self._on_message), sock=ours
            )
            own = [each.fileno() for each in self.sockets]
            others = [each.fileno() for one in self._front_ends.all if one is not self for each in one.sockets]
            arguments = [theirs.fileno(), ",".join(map(str, own)), ",".join(map(str, others))]
            await self.spawn(
                self._front_ends.module, arguments, [theirs.fileno(), *own, *others], MALLOC_SETTINGS | os.environ
            )
        self.quiet_checks = 0
        self.configure()

    def retire(self) -> None:
        super().retire()
        while self.sockets:
            self.sockets.pop().close()

    def configure(self) -> None:
        if self.channel is not None and self._front_ends.state is not None:
            self.channel.send(replace(self._front_ends.state, index=self.index, accepting=self._front_ends.accepting))

    def exited(self) -> None:
        if self.channel is not None:
            self.channel.abort()
        self._front_ends.retired = add_families(self._front_ends.retired + cumulative(self.families))
        self.channel, self.listening, self.activity, self.families = None, False, [], []
        self.waiting = {}
        if not self._front_ends.has_listened and self.restarts + 1 >= MAX_FAILED_STARTS:
            self._front_ends.on_fatal(f"{self.name} keeps exiting before it listens; see its output above")

    async def fetch_metrics(self) -> None:
        if (channel := self.channel) is None or not self.is_answering:
            return
        try:
            reply = await channel.call(GetMetrics(0), Metrics, CALL_SECONDS)
        except OSError:
            return
        if channel is self.channel:
            self.families = reply.families

    def _on_message(self, message: Listening | Heartbeat | SearchModels) -> None:
        self.quiet_checks = 0
        if isinstance(message, Heartbeat):
            self.activity, self.has_conductor = message.ranks, message.has_conductor
            self.heartbeats += 1
            self.waiting = message.waiting
            for model in message.waiting:
                self._front_ends.on_asked_for(model)
            if message.ranks:
                self._front_ends.was_busy = True
                self._front_ends.on_activity(message.ranks)
                for each in message.ranks:
                    self._front_ends.finished[each.rank] += each.succeeded + each.failed
                    self._front_ends.seen_open[each.rank] += each.open
        elif isinstance(message, SearchModels):
            self._front_ends.on_unknown_model()
        elif message.error is None:
            self.listening = self._front_ends.has_listened = True
        elif self._front_ends.has_listened:
            log.error("%s: %s", self.name, message.error)
            self.kill()
        else:
            self._front_ends.on_fatal(message.error)


class FrontEnds:
    """All the front-end children, which the supervisor configures and queries together."""

    def __init__(
        self, count: int, on_activity: Callable[[list[RankActivity]], None], on_fatal: Callable[[str], None]
    ) -> None:
        self.module = "coordinator.proxy"
        """What each of them runs."""
        self.on_activity = on_activity
        self.on_fatal = on_fatal
        self.on_unknown_model: Callable[[], None] = lambda: None
        self.on_asked_for: Callable[[str], None] = lambda model: None
        """Called while a model has requests that cannot ask for a rank."""
        self.state: Configure | None = None
        self.retired: list[MetricFamily] = []
        self.accepting = True
        """False while the `serve` that we are to replace still takes all connections."""
        self.has_listened = False
        self.was_busy = False
        self.finished: Counter[RankId] = Counter()
        """Calls to each rank since the status page's history last emptied this."""
        self.seen_open: Counter[RankId] = Counter()
        """Likewise, the rank's open requests summed over heartbeats, which measures the time that they were open."""
        self.all = [FrontEndProcess(index, self) for index in range(count)]

    @property
    def listening(self) -> int:
        return sum(front_end.is_answering for front_end in self.all)

    @property
    def _channels(self) -> list[Channel]:
        return [one.channel for one in self.all if one.is_answering and one.channel is not None]

    def share_port(self, listen: Listen, inherited: Sequence[socket.socket] = ()) -> None:
        """Binds the inference port for them, so that each can take the connections of one that has stopped.

        All `inherited` sockets are put to use, since closing one would reset the connections that wait on it.
        """
        by_address: dict[object, list[socket.socket]] = {}
        for each in inherited:
            by_address.setdefault(each.getsockname(), []).append(each)
        try:
            for front_end in self.all:
                share = [each for alike in by_address.values() for each in alike[front_end.index :: len(self.all)]]
                front_end.sockets = share or shared_sockets(listen.host, listen.port)
        except OSError as error:
            self.on_fatal(f"cannot listen on {host_port(listen.host, listen.port)}: {error}")

    def configure(self, state: Configure) -> None:
        if state != self.state:
            self.state = state
            for front_end in self.all:
                front_end.configure()

    def start_accepting(self) -> None:
        self.accepting = True
        for front_end in self.all:
            front_end.configure()

    def send(self, message: Message) -> None:
        for channel in self._channels:
            channel.send(message)

    def open_requests(self) -> Counter[str]:
        """By instance."""
        counts: Counter[str] = Counter()
        for front_end in self.all:
            for activity in front_end.activity:
                counts[activity.rank[0]] += activity.open
        return counts

    async def next_heartbeats(self) -> None:
        """Until every listening front end has reported anew. `watch` ends one that never does."""
        heard = {front_end: front_end.heartbeats for front_end in self.all}
        while any(one.listening and one.heartbeats == heartbeats for one, heartbeats in heard.items()):
            await asyncio.sleep(HEARTBEAT_CHECK_SECONDS)

    async def ask(self, call: Call, reply_type: type[R], timeout_seconds: float = CALL_SECONDS) -> list[R]:
        """The replies of those that answered in time."""
        calls = [channel.call(copy.copy(call), reply_type, timeout_seconds) for channel in self._channels]
        return [
            reply for reply in await asyncio.gather(*calls, return_exceptions=True) if isinstance(reply, reply_type)
        ]

    async def ask_one(self, call: Call, reply_type: type[R], timeout_seconds: float = CALL_SECONDS) -> R | None:
        """For work that must be done only once. None if the first listening front end does not answer."""
        for channel in self._channels[:1]:
            with contextlib.suppress(OSError):
                return await channel.call(call, reply_type, timeout_seconds)
        return None

    async def metrics(self) -> list[MetricFamily]:
        """A front end that does not answer counts as it last did, so that no total ever falls."""
        await asyncio.gather(*(front_end.fetch_metrics() for front_end in self.all))
        if self.state is not None:
            # Living front ends drop a model's series when it goes, and alerts count on that.
            self.retired = only_of(self.retired, "model", [model.name for model in self.state.models])
            self.retired = only_of(self.retired, "engine_instance", [each.id for each in self.state.instances])
        return add_families([*self.retired, *(family for one in self.all for family in one.families)])

    async def watch(self) -> None:
        """Checks are counted, not timed, so that a pause of this process is not blamed on its children."""
        for check in itertools.count(1):
            await asyncio.sleep(CHECK_SECONDS)
            for front_end in self.all:
                front_end.quiet_checks += self.state is not None
                if front_end.quiet_checks > (FROZEN_CHECKS if front_end.listening else START_CHECKS):
                    log.error("%s is frozen; killing it", front_end.name)
                    front_end.quiet_checks, front_end.listening = 0, False
                    front_end.kill()
            if self.was_busy and check % METRICS_CHECKS == 0:
                # A crash then loses only the last few seconds of counts.
                self.was_busy = False
                await asyncio.gather(*(front_end.fetch_metrics() for front_end in self.all))
