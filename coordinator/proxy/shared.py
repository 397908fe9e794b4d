"""The parts of a front end that all its requests use."""

import time
from collections import OrderedDict
from collections.abc import Iterable

from coordinator.config.schema import Config
from coordinator.core.fleet import RankId
from coordinator.ipc.conductor import KeyUsed, ResponseHeld
from coordinator.ipc.front_end import Configure
from coordinator.proxy.forwarding.callbacks import Callbacks
from coordinator.proxy.forwarding.engines import Engines
from coordinator.proxy.forwarding.retries import new_budget
from coordinator.routing.catalog import Catalog
from coordinator.routing.conductor_client import ConductorClient
from coordinator.routing.prompts import Prompts
from coordinator.routing.tenants import ApiKeys
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.reporting import Reporter
from coordinator.telemetry.request_log import RequestLog
from engine_adapters.events import event_traits

HELD_RESPONSES = 200_000


class Shared:
    def __init__(self) -> None:
        self.config = Config()
        self.catalog = Catalog()
        self.access = ApiKeys()
        self.engines = Engines()
        self.prompts = Prompts(self.engines)
        self.placer = ConductorClient(self._hear)
        self.callbacks = Callbacks()
        self.metrics = FrontEndMetrics()
        self.journal = RequestLog()
        self.reporter = Reporter(self.metrics)
        self.retry_budget = new_budget()
        self.hides_hits = False
        """Set where events do not show salts, so that a predicted hit could betray another tenant's prompt."""
        self._held_responses: OrderedDict[str, ResponseHeld] = OrderedDict()
        self.metrics.open_requests.set_function(lambda: len(self.journal.open))

    def configure(self, message: Configure) -> None:
        self.reporter.flush()
        self.config = config = message.config
        self.catalog = catalog = Catalog(message.models, message.instances)
        self.access.configure(config.api_keys)
        self.hides_hits = any(key.cache_salt for key in config.api_keys) and not all(
            event_traits(each.engine, each.version).shows_salt for each in message.instances
        )
        self.engines.configure(message.instances, message.access, config.timeouts)
        self.prompts.configure(message.models, catalog)
        self.placer.set_catalog(catalog)
        self.placer.conductors.configure(config.conductor)
        self.callbacks.configure(config.listen, message.index)
        self.metrics.keep_only(catalog.by_model)
        self.reporter.logs_requests = config.logging.requests

    def layouts(self, model: str) -> Iterable[tuple[str, int]]:
        """The conductor's, where there is one: it has seen the block sizes in the events."""
        return self.placer.conductors.layouts.get(model) or self.catalog.layouts.get(model, [])

    def holder_of(self, response_id: str | None) -> RankId | None:
        """The rank that made a stored response, if we know it and it is still in the fleet."""
        held = None if response_id is None else self._held_responses.get(response_id)
        return held.rank if held is not None and held.rank in self.catalog.pins else None

    def is_another_tenants(self, response_id: str, tenant: str | None) -> bool:
        return (held := self._held_responses.get(response_id)) is not None and held.tenant != tenant

    def hold_response(self, response_id: str, rank: RankId, tenant: str | None) -> None:
        notice = ResponseHeld(response_id, rank, tenant)
        self._hear(notice)
        self.placer.send(notice)

    def _hear(self, notice: object) -> None:
        if isinstance(notice, KeyUsed):
            self.access.used_elsewhere(notice.name, time.monotonic())
        # vLLM lets a client choose its response's id, which must not make somebody else's its own.
        elif isinstance(notice, ResponseHeld) and not self.is_another_tenants(notice.response_id, notice.tenant):
            self._held_responses[notice.response_id] = notice
            if len(self._held_responses) > HELD_RESPONSES:
                self._held_responses.popitem(last=False)
