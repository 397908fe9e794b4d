"""Builds the parts of a front end, and gives each only those that it uses."""

from coordinator.config.schema import Listen
from coordinator.ipc.front_end import Configure
from coordinator.proxy.app import App
from coordinator.proxy.cors import Cors
from coordinator.proxy.forwarding.attempts import Forwarder
from coordinator.proxy.forwarding.callbacks import Callbacks
from coordinator.proxy.forwarding.engines import Engines
from coordinator.proxy.http.server import HttpServer
from coordinator.routing.model_search import ModelSearch
from coordinator.routing.router import RoutingCore
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.request_log import RequestLog


class Proxy:
    """The inference port's server and everything behind it."""

    def __init__(self) -> None:
        self.engines = Engines()
        self.callbacks = Callbacks()
        self.core = RoutingCore(self.engines)
        self.metrics = FrontEndMetrics()
        self.requests = RequestLog(self.metrics)
        self._model_search = ModelSearch()
        self._forwarders: list[Forwarder] = []
        self._cors = Cors(self.core, self.engines)
        self.app = app = self.add_app(Forwarder)
        self.http = HttpServer(Listen(), app.handle, app.screen, app.refused)

    def add_app(self, kind: type[Forwarder]) -> App:
        """An app that reaches engines through this kind of forwarder, and shares all else with the others."""
        forwarder = kind(self.core, self.engines, self.callbacks, self.metrics)
        self._forwarders.append(forwarder)
        return App(self.core, forwarder, self.requests, self._cors, self._model_search)

    def configure(self, message: Configure) -> None:
        config = message.config
        self.requests.configure(config.logging, config.telemetry)
        self.engines.configure(message.instances, message.access, config.timeouts)
        self.core.configure(config, message.models, message.instances)
        self.core.conductor.gate.set_holds(message.holds)
        self.callbacks.configure(config.listen, message.index)
        for forwarder in self._forwarders:
            forwarder.configure(config)
        self.metrics.keep_only(self.core.catalog.by_model)
        self.metrics.instances.keep_only(self.core.catalog.instances.values())
        self.metrics.teams.configure(self.core.keys.listed_teams, self.core.catalog.by_model)
        self._cors.configure(config.listen.cors_origins)
        self.app.probe_token = message.probe_token.encode()
        self.http.limits = config.listen

    def sweep(self, now: float) -> None:
        """Ends whatever has timed out, and keeps silent streams alive."""
        self.http.sweep(now)
        self.callbacks.server.sweep(now)
        for forwarder in self._forwarders:
            forwarder.sweep(now)
        self.engines.sweep(now)

    async def close(self) -> None:
        self.requests.close()
        await self.core.close()
