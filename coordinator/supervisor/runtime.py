"""The running coordinator as the admin API and the sources of instances see it."""

import asyncio
import socket
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from coordinator.config.schema import Config
from coordinator.fleet.view import FleetView
from coordinator.fleet.watcher import PROBE_TOKEN
from coordinator.ipc.front_end import Configure, GetRequests, ModelsSearched, Requests, Tokenize, Tokenized
from coordinator.supervisor.autoscaling import DesiredInstances
from coordinator.supervisor.child import Child
from coordinator.supervisor.conductors import ConductorProcess, Conductors
from coordinator.supervisor.fleet_runner import COALESCE_SECONDS, TOKENIZER_LOAD_SECONDS, FleetRunner, wait_until
from coordinator.supervisor.front_ends import FrontEnds
from coordinator.supervisor.saved_cordons import SavedCordons

EXIT_SECONDS = 5.0
"""What a front end gets, beyond the grace period, to end its last requests with an error."""
SNAPSHOT_SECONDS = 20.0


class Runtime(FleetRunner):
    """The fleet of `serve`, whose front ends and conductor are child processes."""

    def __init__(
        self,
        config: Config,
        conductor_process: ConductorProcess | None = None,
        on_fatal: Callable[[str], None] = lambda reason: None,
    ) -> None:
        super().__init__(config, Conductors(config.conductor, conductor_process), on_fatal)
        self.front_ends = FrontEnds(config.listen.processes, self.observe, on_fatal)
        self.front_ends.on_unknown_model = self.search_models
        self.desired_instances = DesiredInstances(self)
        self.front_ends.on_asked_for = self.desired_instances.asked_for
        if config.picker is not None:
            self.front_ends.module = "coordinator.ext_proc"
        self.conductor_process = conductor_process
        self.children: list[Child] = [*self.front_ends.all, *filter(None, [conductor_process])]
        self.stopping = False
        self.reload_failed = False
        self._saved_cordons: SavedCordons | None = None

    def keep_cordons_in(self, saved: SavedCordons) -> None:
        self._saved_cordons = saved
        self.membership.merge_overrides(saved.read())

    def start_children(self, inherited: Sequence[socket.socket] = ()) -> None:
        self.front_ends.share_port(self.config.listen, inherited)
        for child in self.children:
            self.spawn(child.keep_running())

    def retire_children(self) -> None:
        self.stopping = True
        self._dirty.set()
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
        self.spawn(self.front_ends.watch())
        self.spawn(self.desired_instances.run())
        super().start()

    def unready_reason(self) -> str | None:
        if self.stopping:
            return "shutting down"
        if self.started and not self.front_ends.listening:
            return "no front end is listening"
        return super().unready_reason()

    async def tokenize(self, request: Tokenize) -> Tokenized:
        needed = 1 if self.started else len(self.front_ends.all)
        await wait_until(lambda: self.front_ends.listening >= needed, TOKENIZER_LOAD_SECONDS)
        self._publish()
        # Every front end is asked, so that each has its tokenizer loaded before the instance counts as ready.
        replies = await self.front_ends.ask(request, Tokenized, TOKENIZER_LOAD_SECONDS)
        if not replies:
            raise ConnectionError("no front end answered")
        return replies[0]

    def _publish(self) -> None:
        # After a takeover the file is the successor's.
        if self._saved_cordons is not None and self._dirty.is_set() and not self.stopping:
            self._saved_cordons.write(self.membership.overrides.entries())
        super()._publish()

    def _configure_front_ends(self, view: FleetView) -> None:
        config = replace(self.config, admin=replace(self.config.admin, api_key=None))
        models, instances = list(view.models.values()), list(view.instances.values())
        is_ready = self.started and not self.stopping
        self.front_ends.configure(
            Configure(0, config, models, instances, view.access, is_ready, holds=self.holds, probe_token=PROBE_TOKEN)
        )

    async def _front_ends_caught_up(self) -> None:
        await self.front_ends.ask(GetRequests(0, limit=0), Requests)

    async def _front_ends_listening(self) -> None:
        while self.front_ends.listening < len(self.front_ends.all):
            await asyncio.sleep(COALESCE_SECONDS)

    def _front_ends_have_conductor(self) -> bool:
        return all(one.has_conductor for one in self.front_ends.all)

    def _models_searched(self) -> None:
        self.front_ends.send(ModelsSearched())

    async def _next_open_requests(self, instance: str) -> int:
        await self.front_ends.next_heartbeats()
        return self.front_ends.open_requests()[instance]
