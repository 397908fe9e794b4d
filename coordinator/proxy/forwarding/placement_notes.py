"""Tells the metrics, the request's record and the client where each attempt went and why."""

from coordinator.config.schema import Config
from coordinator.core.records import AttemptRecord, Fallback
from coordinator.proxy.forwarding.delivery import Delivery
from coordinator.proxy.forwarding.retries import RetryPlan
from coordinator.proxy.forwarding.routing_headers import RoutingHeaders
from coordinator.proxy.forwarding.sliced_usage import SlicedUsage
from coordinator.routing.catalog import Catalog
from coordinator.routing.conductor_client import Lease
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.telemetry.request_log import RequestContext
from engine_adapters.apis import APIS


class PlacementNotes:
    """Writes down placements, for one config and fleet."""

    def __init__(self, config: Config, catalog: Catalog, metrics: FrontEndMetrics) -> None:
        self._catalog = catalog
        self._metrics = metrics
        self._headers = RoutingHeaders(config, catalog.instances.values())

    def placed(self, lease: Lease, plan: RetryPlan, delivery: Delivery) -> int:
        """Puts the placement in the metrics, the request's record and the reply's headers. Returns its number."""
        placement, request, context = lease.placement, lease.request, delivery.context
        record = context.record
        context.enter("prefill")
        (instance, dp_rank), decode = placement.rank, placement.decode_rank or (None, None)
        record.attempts.append(
            AttemptRecord(instance=instance, dp_rank=dp_rank, decode_instance=decode[0], decode_dp_rank=decode[1])
        )
        reason = self._catalog.reason_for(request, placement)
        series = self._metrics.of(request.model)
        series.placements[reason].inc()
        series.queued.observe(placement.queued_seconds)
        if placement.reason == "no_conductor":
            self.fell_back(context, "no_conductor")
        sliced = 0
        if placement.sliced_tokens or plan.sliced_tokens:
            sliced = self._note_slices(lease, plan, delivery)
        if delivery.continuation is None:
            predicted, record.sliced_tokens = max(placement.cached_tokens - sliced, 0), sliced
            record.reason, record.candidates = reason, placement.candidates
            record.miss_cause = "diverged" if record.miss_cause == "diverged" else placement.exact_miss_cause
            record.prompt_tokens, record.predicted_cached_tokens = request.prompt_tokens, predicted
            record.rendering_differs = differs = placement.rendering_differs
            delivery.exchange.added_headers = delivery.limit_headers + self._headers.lines(
                placement.rank, predicted, reason, differs
            )
        return len(record.attempts)

    def _note_slices(self, lease: Lease, plan: RetryPlan, delivery: Delivery) -> int:
        """Returns how many of the tokens that the rank has cached were computed for this very request."""
        placement, request = lease.placement, lease.request
        self._metrics.of(request.model).sliced.inc(placement.sliced_tokens)
        sliced = plan.sliced_tokens[placement.rank] = (
            plan.sliced_tokens.get(placement.rank, 0) + placement.sliced_tokens
        )
        most = None if placement.decode_rank is None else placement.cached_tokens
        delivery.sliced = SlicedUsage(APIS[request.route], sliced, most) if sliced else None
        return sliced

    def fell_back(self, context: RequestContext, reason: Fallback) -> None:
        if context.fallback != reason:
            context.fallback = reason
            self._metrics.fallbacks.labels(reason).inc()
