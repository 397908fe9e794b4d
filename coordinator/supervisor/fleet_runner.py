"""Watches the fleet, and keeps conductors and front ends informed of it. `serve` and the library both run one."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from coordinator.config.schema import Config
from coordinator.core.fleet import EngineLoad
from coordinator.core.records import RankActivity
from coordinator.fleet.holds import hold_ends
from coordinator.fleet.member import Member
from coordinator.fleet.membership import Membership
from coordinator.fleet.sources.kubernetes.discovery import PodDiscovery
from coordinator.fleet.view import FleetView, describe_changes
from coordinator.fleet.watcher import Watcher
from coordinator.ipc.conductor import ReportLoad, SetFleet
from coordinator.ipc.front_end import Tokenize, Tokenized
from coordinator.routing.model_search import SEARCH_INTERVAL_SECONDS, SEARCH_SECONDS
from coordinator.supervisor.conductors import Conductors
from coordinator.supervisor.replica_view import ReplicaView

log = logging.getLogger(__name__)

COALESCE_SECONDS = 0.05
CONDUCTOR_START_SECONDS = 20.0
TOKENIZER_LOAD_SECONDS = 60.0
POD_LIST_SECONDS = 15.0
STREAMS_SECONDS = 2.0
DRAIN_END_CHECK_SECONDS = 0.5


class FleetRunner(ABC):
    """The fleet's members with a watcher for each. A subclass says how front ends are reached."""

    def __init__(self, config: Config, conductors: Conductors, on_fatal: Callable[[str], None]) -> None:
        """Nothing is contacted until `start`."""
        self._dirty = asyncio.Event()
        self.membership = Membership(config, self._dirty.set)
        self.pods = PodDiscovery(self.membership, self.spawn)
        self.conductors = conductors
        self.replicas = ReplicaView(self.membership, conductors)
        self.started = False
        """Whether the first round of contacts is over."""
        self._on_fatal = on_fatal
        self._publishing = False
        self._models_wanted = asyncio.Event()
        self._first_to_settle = asyncio.Lock()
        self._published = FleetView()
        self._watchers: dict[Member, tuple[Watcher, asyncio.Task[None]]] = {}
        self._draining: set[Member] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    def _configure_front_ends(self, view: FleetView) -> None: ...

    @abstractmethod
    async def _front_ends_caught_up(self) -> None:
        """Returns when they have taken in the last configuration."""

    @abstractmethod
    async def _front_ends_listening(self) -> None: ...

    @abstractmethod
    def _front_ends_have_conductor(self) -> bool: ...

    @abstractmethod
    def _models_searched(self) -> None:
        """Tells front ends that the search they asked for is over."""

    @abstractmethod
    async def _next_open_requests(self, instance: str) -> int:
        """Waits a moment for a fresh count."""

    @abstractmethod
    async def tokenize(self, request: Tokenize) -> Tokenized:
        """Raises OSError if no front end answers."""

    @property
    def config(self) -> Config:
        return self.membership.config

    @property
    def holds(self) -> dict[str, float]:
        """For each model whose requests are held, the Unix time at which they go on."""
        return hold_ends(self.membership.overrides, time.time())

    def start(self) -> None:
        for link in self.conductors.links:
            self.spawn(link.run())
        self.spawn(self._run())
        self.spawn(self._search_models())
        self.spawn(self._end_drains())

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
        if not self.started:
            return "starting"
        # Requests must reach us if they are to wait for an instance.
        if self._has_serving_instance() or any(model.autoscaling.wait_seconds for model in self.config.models):
            return None
        return "no instance is serving"

    def _has_serving_instance(self) -> bool:
        return any(member.state == "serving" and member.settled for member in self.membership.members.values())

    async def sync(self) -> None:
        """Returns when the changes so far have reached every front end and conductor that answers."""
        self._publish()
        await asyncio.gather(self._front_ends_caught_up(), self.conductors.caught_up())

    async def settle(self, members: list[Member], timeout_seconds: float) -> None:
        """Waits for these members' first contact, and then for their event streams, so that no early event is lost."""
        if not self._publishing:
            return
        self._publish()
        await wait_until(
            lambda: all(member.settled or member not in self._watchers for member in members), timeout_seconds
        )
        await self._streams_connected(members)

    async def before_settling(self, member: Member) -> None:
        async with self._first_to_settle:
            if self.started and not self._has_serving_instance():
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

    def report_load(self, loads: list[EngineLoad]) -> None:
        if loads:
            self.conductors.send(ReportLoad(loads))

    def observe(self, activity: list[RankActivity]) -> None:
        """Takes in how a front end's calls to engines have gone."""
        self.membership.observe(activity, time.monotonic())
        for one in activity:
            member = self.membership.members.get(one.rank[0]) if one.unreachable else None
            if member in self._watchers:
                self._watchers[member][0].connection_failed()

    def search_models(self) -> None:
        """Asks every engine for its models and adapters, soon. Calls that come close together share one search."""
        self._models_wanted.set()

    async def _search_models(self) -> None:
        while True:
            await self._models_wanted.wait()
            self._models_wanted.clear()
            next_at = time.monotonic() + SEARCH_INTERVAL_SECONDS
            for watcher, _ in self._watchers.values():
                watcher.read_models_now()
            await wait_until(
                lambda: not any(one.is_reading_models for one, _ in self._watchers.values()), SEARCH_SECONDS
            )
            self._publish()
            await self.conductors.caught_up()
            self._models_searched()
            await asyncio.sleep(next_at - time.monotonic())

    async def _end_drains(self) -> None:
        while True:
            await asyncio.sleep(DRAIN_END_CHECK_SECONDS)
            self.membership.end_drains(time.time())

    async def _run(self) -> None:
        self._follow_members()
        # Front ends are configured only now, so that their first call to the conductor succeeds.
        await wait_until(
            lambda: all(link.was_tried.is_set() for link in self.conductors.links), CONDUCTOR_START_SECONDS
        )
        self._publishing = True
        self._dirty.set()
        self.spawn(self._finish_starting())
        while True:
            await self._dirty.wait()
            self._publish()
            await asyncio.sleep(COALESCE_SECONDS)

    async def _finish_starting(self) -> None:
        await self._front_ends_listening()
        await wait_until(lambda: self.pods.has_answered, POD_LIST_SECONDS)
        await self.settle(list(self.membership.members.values()), TOKENIZER_LOAD_SECONDS + 5)
        if any(link.is_up for link in self.conductors.links):
            await wait_until(self._front_ends_have_conductor, CONDUCTOR_START_SECONDS)
        self.started = True
        self._dirty.set()
        reason = self.unready_reason()
        log.info("ready" if reason is None else f"started, but not ready: {reason}")

    def _publish(self) -> None:
        if not self._publishing or not self._dirty.is_set():
            return
        self._dirty.clear()
        view = self.membership.view()
        for level, line in describe_changes(self._published, view):
            log.log(level, "%s", line)
        self._published = view
        # A conductor hears first: it must know an instance before a front end asks for a place on it.
        instances, overrides = list(view.instances.values()), self.membership.overrides.entries()
        self.conductors.set_fleet(SetFleet(instances, self.config.scheduler, self.replicas.name, overrides))
        self._configure_front_ends(view)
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
            idle_checks = 0 if await self._next_open_requests(member.id) else idle_checks + 1
        self._draining.discard(member)
        if member.draining:
            self.membership.remove(member)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            log.error("internal error", exc_info=error)
            self._on_fatal(f"internal error: {error!r}")


async def wait_until(condition: Callable[[], bool], timeout_seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while not condition():
                await asyncio.sleep(COALESCE_SECONDS)
