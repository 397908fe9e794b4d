"""The running coordinator as the admin API and the sources of instances see it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from coordinator.config.schema import Config
from coordinator.core.fleet import EngineLoad
from coordinator.core.records import RankActivity
from coordinator.fleet.member import Member
from coordinator.fleet.membership import Membership
from coordinator.fleet.sources.kubernetes.discovery import PodDiscovery
from coordinator.fleet.view import FleetView, describe_changes
from coordinator.fleet.watcher import Watcher
from coordinator.ipc.conductor import ReportLoad, SetFleet
from coordinator.ipc.front_end import Configure, GetRequests, Requests, Tokenize, Tokenized
from coordinator.supervisor.child import Child
from coordinator.supervisor.conductors import ConductorProcess, Conductors
from coordinator.supervisor.front_ends import FrontEnds

log = logging.getLogger(__name__)

COALESCE_SECONDS = 0.05
CONDUCTOR_START_SECONDS = 20.0
TOKENIZER_LOAD_SECONDS = 60.0
POD_LIST_SECONDS = 15.0
STREAMS_SECONDS = 2.0
EXIT_SECONDS = 5.0
"""What a front end gets, beyond the grace period, to end its last requests with an error."""
SNAPSHOT_SECONDS = 20.0


class Runtime:
    """Nothing is contacted until `start`."""

    def __init__(
        self,
        config: Config,
        conductor_process: ConductorProcess | None = None,
        on_fatal: Callable[[str], None] = lambda reason: None,
    ) -> None:
        self._dirty = asyncio.Event()
        self.membership = Membership(config, self._dirty.set)
        self.pods = PodDiscovery(self.membership, self.spawn)
        self.front_ends = FrontEnds(config.listen.processes, self._on_activity, on_fatal)
        self.conductor_process = conductor_process
        self.children: list[Child] = [*self.front_ends.all, *filter(None, [conductor_process])]
        self.conductors = Conductors(config.conductor, conductor_process)
        self.started = False
        """Whether the first round of contacts is over."""
        self.stopping = False
        self.reload_failed = False
        self._on_fatal = on_fatal
        self._publishing = False
        self._first_to_settle = asyncio.Lock()
        self._published = FleetView()
        self._watchers: dict[Member, tuple[Watcher, asyncio.Task[None]]] = {}
        self._draining: set[Member] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def config(self) -> Config:
        return self.membership.config

    def start_children(self) -> None:
        for child in self.children:
            self.spawn(child.keep_running())

    def retire_children(self) -> None:
        self.stopping = True
        for child in self.children:
            child.retire()

    async def stop_children(self, grace_seconds: float, on_drained: Callable[[], None] = lambda: None) -> None:
        """The conductor goes last, since front ends need it until their open requests have ended."""
        self.retire_children()
        await asyncio.gather(*(one.stop(grace_seconds + EXIT_SECONDS) for one in self.front_ends.all))
        on_drained()
        if self.conductor_process is not None:
            await self.conductor_process.stop(SNAPSHOT_SECONDS if self.config.conductor.snapshot_file else EXIT_SECONDS)

    def start(self) -> None:
        for link in self.conductors.links:
            self.spawn(link.run())
        self.spawn(self.front_ends.watch())
        self.spawn(self._run())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs until `close`. An exception in it stops the coordinator, rather than leave it half working."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def unready_reason(self) -> str | None:
        if self.stopping:
            return "shutting down"
        if not self.started:
            return "starting"
        if not self.front_ends.listening:
            return "no front end is listening"
        if not any(member.state == "serving" and member.settled for member in self.membership.members.values()):
            return "no instance is serving"
        return None

    async def sync(self) -> None:
        """Returns when the changes so far have reached every front end and conductor that answers."""
        self._publish()
        await asyncio.gather(self.front_ends.ask(GetRequests(0, limit=0), Requests), self.conductors.caught_up())

    async def settle(self, members: list[Member], timeout_seconds: float) -> None:
        """Waits for these members' first contact, and then for their event streams, so that no early event is lost."""
        if not self._publishing:
            return
        self._publish()
        await _until(lambda: all(member.settled or member not in self._watchers for member in members), timeout_seconds)
        await self._streams_connected(members)

    async def before_settling(self, member: Member) -> None:
        async with self._first_to_settle:
            if self.started and self.unready_reason() is not None:
                await self._streams_connected([member])

    async def _streams_connected(self, members: list[Member]) -> None:
        await self.sync()
        names = {member.id for member in members if member.state != "down"}
        deadline = time.monotonic() + STREAMS_SECONDS
        while time.monotonic() < deadline and (status := await self.conductors.status()):
            if not any(
                rank.instance in names and rank.stream.state in ("connecting", "replaying") for rank in status.ranks
            ):
                break
            await asyncio.sleep(COALESCE_SECONDS)

    async def tokenize(self, request: Tokenize) -> Tokenized:
        needed = 1 if self.started else len(self.front_ends.all)
        await _until(lambda: self.front_ends.listening >= needed, TOKENIZER_LOAD_SECONDS)
        self._publish()
        # Every front end is asked, so that each has its tokenizer loaded before the instance counts as ready.
        replies = await self.front_ends.ask(request, Tokenized, TOKENIZER_LOAD_SECONDS)
        if not replies:
            raise ConnectionError("no front end answered")
        return replies[0]

    def report_load(self, loads: list[EngineLoad]) -> None:
        if loads:
            self.conductors.send(ReportLoad(loads))

    async def _run(self) -> None:
        self._follow_members()
        # Front ends are configured only now, so that their first call to the conductor succeeds.
        await _until(lambda: all(link.was_tried.is_set() for link in self.conductors.links), CONDUCTOR_START_SECONDS)
        self._publishing = True
        self._dirty.set()
        self.spawn(self._finish_starting())
        while True:
            await self._dirty.wait()
            self._publish()
            await asyncio.sleep(COALESCE_SECONDS)

    async def _finish_starting(self) -> None:
        while self.front_ends.listening < len(self.front_ends.all):
            await asyncio.sleep(COALESCE_SECONDS)
        await _until(lambda: self.pods.has_answered, POD_LIST_SECONDS)
        await self.settle(list(self.membership.members.values()), TOKENIZER_LOAD_SECONDS + 5)
        if any(link.is_up for link in self.conductors.links):
            await _until(lambda: all(one.has_conductor for one in self.front_ends.all), CONDUCTOR_START_SECONDS)
        self.started = True
        reason = self.unready_reason()
        log.info("ready" if reason is None else f"started, but not ready: {reason}")

    def _publish(self) -> None:
        if not self._publishing or not self._dirty.is_set():
            return
        self._dirty.clear()
        snapshot = self.membership.snapshot()
        for level, line in describe_changes(self._published, snapshot):
            log.log(level, "%s", line)
        self._published = snapshot
        instances = list(snapshot.instances.values())
        # A conductor hears first: it must know an instance before a front end asks for a place on it.
        self.conductors.set_fleet(SetFleet(instances, self.config.scheduler))
        config = replace(self.config, admin=replace(self.config.admin, api_key=None))
        self.front_ends.configure(Configure(0, config, list(snapshot.models.values()), instances, snapshot.access))
        self._follow_members()

    def _follow_members(self) -> None:
        self.pods.follow()
        members = self.membership.members
        for member, (watcher, task) in list(self._watchers.items()):
            if members.get(member.id) is not member or watcher.settings != member.wanted.instance:
                task.cancel()
                del self._watchers[member]
        for member in members.values():
            if member in self._watchers:
                self._watchers[member][0].fleet_changed()
            else:
                watcher = Watcher(member, self.membership, self)
                self._watchers[member] = watcher, self.spawn(watcher.run())
            if member.draining and member not in self._draining:
                self._draining.add(member)
                self.spawn(self._remove_when_idle(member))

    async def _remove_when_idle(self, member: Member) -> None:
        timeouts = self.config.timeouts
        deadline = time.monotonic() + timeouts.first_token_seconds + timeouts.whole_reply_seconds
        await self.sync()
        idle_checks = 0
        while member.draining and idle_checks < 2 and time.monotonic() < deadline:
            await self.front_ends.next_pulses()
            idle_checks = 0 if self.front_ends.open_requests()[member.id] else idle_checks + 1
        self._draining.discard(member)
        if member.draining:
            self.membership.remove(member)

    def _on_activity(self, activity: list[RankActivity]) -> None:
        self.membership.observe(activity, time.monotonic())
        for one in activity:
            member = self.membership.members.get(one.rank[0]) if one.unreachable else None
            if member in self._watchers:
                self._watchers[member][0].connection_failed()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            log.error("internal error", exc_info=error)
            self._on_fatal(f"internal error: {error!r}")


async def _until(condition: Callable[[], bool], timeout_seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while not condition():
                await asyncio.sleep(COALESCE_SECONDS)
