"""The fleet's watchers, the conductor and the routing core, all in the caller's event loop."""

import asyncio

from msgspec.structs import replace

from coordinator.conductor.server.embedded import EmbeddedConductor
from coordinator.config.schema import Config
from coordinator.fleet.view import FleetView
from coordinator.ipc.dial import Dial, dial
from coordinator.ipc.front_end import Tokenize, Tokenized
from coordinator.library.engine_calls import HttpxCalls
from coordinator.routing.cached_counts import CachedCounts
from coordinator.routing.model_search import ModelSearch
from coordinator.routing.router import RoutingCore
from coordinator.supervisor.conductors import Conductors
from coordinator.supervisor.fleet_runner import COALESCE_SECONDS, TOKENIZER_LOAD_SECONDS, FleetRunner

EMBEDDED_URL = "in this process"
DRAIN_CHECK_SECONDS = 0.25


class InProcessRunner(FleetRunner):
    """The fleet of a `Router`, whose one front end is a routing core in this process."""

    def __init__(self, config: Config) -> None:
        self.failure: str | None = None
        """Set if watching the fleet has stopped on an internal error."""
        self._embedded = None if config.conductor.urls else EmbeddedConductor()
        reach: Dial = dial if self._embedded is None else self._embedded.dial
        if self._embedded is not None:
            config = replace(config, conductor=replace(config.conductor, urls=(EMBEDDED_URL,)))
        super().__init__(config, Conductors(config.conductor, None, reach), self._fail)
        self.engines = HttpxCalls(config.timeouts.first_token_seconds)
        self.core = RoutingCore(self.engines, reach)
        self.cached_counts = CachedCounts()
        self.model_search = ModelSearch()
        self.model_search.ask = self.search_models

    async def start_and_wait(self) -> None:
        """Every step of the start has a time limit, so this ends."""
        self.start()
        while not self.started and self.failure is None:
            await asyncio.sleep(COALESCE_SECONDS)
        await self.sync()

    async def close(self) -> None:
        await super().close()
        await self.core.close()
        await self.engines.close()
        if self._embedded is not None:
            await self._embedded.close()

    async def tokenize(self, request: Tokenize) -> Tokenized:
        await self.sync()
        async with asyncio.timeout(TOKENIZER_LOAD_SECONDS):
            return await self.core.prompts.sample(request, self.config.listen.max_json_depth)

    def _configure_front_ends(self, view: FleetView) -> None:
        self.engines.fleet = view
        self.cached_counts.keep_only(view.instances.values())
        self.core.configure(self.config, list(view.models.values()), list(view.instances.values()))
        self.core.conductor.gate.set_holds(self.holds)

    async def _front_ends_caught_up(self) -> None:
        """The core is configured by a plain call."""

    async def _front_ends_listening(self) -> None:
        """The core needs no start."""

    def _front_ends_have_conductor(self) -> bool:
        return self.core.conductor.links.channel is not None

    def _models_searched(self) -> None:
        self.model_search.done()

    async def _next_open_requests(self, instance: str) -> int:
        await asyncio.sleep(DRAIN_CHECK_SECONDS)
        return sum(rank[0] == instance for rank in self.core.conductor.open_ranks())

    def _fail(self, reason: str) -> None:
        self.failure = reason
