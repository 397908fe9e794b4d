"""The proxy's handling of a request, for one that a gateway carries."""

from functools import cached_property

from msgspec.structs import replace

from coordinator.config.schema import Config
from coordinator.core.errors import RoutingError
from coordinator.core.fleet import RankId
from coordinator.ext_proc.endpoints import Endpoints
from coordinator.ext_proc.exchange import GatewayExchange
from coordinator.ext_proc.legs import GatewayCall, GatewayLegs
from coordinator.proxy.forwarding.attempts import Forwarder
from coordinator.proxy.forwarding.delivery import Delivery
from coordinator.proxy.forwarding.engine_response import LegFailure
from coordinator.proxy.forwarding.legs import Legs
from coordinator.proxy.forwarding.retries import RetryPlan
from coordinator.proxy.http.exchange import Exchange
from coordinator.proxy.upstream import UpstreamRequest
from coordinator.routing.conductor_client import Lease
from coordinator.telemetry.request_log import RequestContext


class SingleAttempt(RetryPlan):
    """A gateway asks only once where a request should go."""

    def allows_retry(self, failure: LegFailure, now: float) -> bool:
        self.failures.append(failure)
        return False


class GatewayForwarder(Forwarder):
    """Places, times, relays and counts a request as the proxy does, in one attempt of one leg."""

    @cached_property
    def endpoints(self) -> Endpoints:
        return Endpoints()

    def configure(self, config: Config) -> None:
        super().configure(replace(config, retries=replace(config.retries, continue_streams=False)))
        self._fallbacks = config.picker.fallbacks if config.picker else 0
        self.endpoints.keep_only(self._core.catalog.instances.values())

    async def forward(self, exchange: Exchange, context: RequestContext, upstream: UpstreamRequest) -> None:
        assert isinstance(exchange, GatewayExchange)
        request = upstream.request
        request.handoff = False
        if request.api.generates:
            self._core.catalog.check_needs_no_pairing(request.model)
        if exchange.subset is not None:
            request.among = await self._instances_in(exchange.subset, request.model)
        await super().forward(exchange, context, upstream)

    async def _instances_in(self, subset: frozenset[str], model: str) -> tuple[str, ...]:
        """Raises RoutingError if there are none."""
        instances = self._core.catalog.by_model.get(model, ())
        allowed = tuple([each.id for each in instances if await self.endpoints.of(each) in subset])
        if not allowed:
            message = f"the gateway's subset hint allows no instance of model {model!r}"
            raise RoutingError("no_instance", message, retry_after_seconds=1)
        return allowed

    def _new_plan(self) -> RetryPlan:
        return SingleAttempt(self._retries, self._budget)

    def _new_legs(
        self, lease: Lease, upstream: UpstreamRequest, plan: RetryPlan, delivery: Delivery, request_id: str
    ) -> Legs:
        def move_booking(rank: RankId) -> None:
            attempt = delivery.context.record.attempts[-1]
            attempt.error = f"{attempt.instance} rank {attempt.dp_rank}: the gateway went on to another endpoint"
            self._metrics.retries.labels("refused").inc()
            lease.move(rank)
            self._notes.placed(lease, plan, delivery)

        assert isinstance(delivery.exchange, GatewayExchange)
        on_comment = None if delivery.keep_alive is None else delivery.keep_alive.write
        catalog = self._core.catalog
        legs = GatewayLegs(catalog, self._engines, self._callbacks, upstream, request_id, on_comment=on_comment)
        legs.call = GatewayCall(delivery.exchange, lease, self.endpoints, self._fallbacks, move_booking)
        return legs
