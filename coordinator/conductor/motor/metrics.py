"""Motor's metric names, under the prefix kv_conductor_."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.conductor.index.rank_cache import TIER_NAMES
from coordinator.conductor.motor.registry import Registry


class MotorMetrics(Collector):
    """Collects the conductor's metrics under Motor's names."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._collectors = CollectorRegistry()
        self._collectors.register(self)
        self.queries = Counter("kv_conductor_queries", "Queries.", ["endpoint", "result"], registry=self._collectors)
        self.query_seconds = Histogram(
            "kv_conductor_query_duration_seconds",
            "Time to decode and answer a query.",
            buckets=(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0),
            registry=self._collectors,
        )

    def render(self) -> bytes:
        return generate_latest(self._collectors)

    def collect(self) -> Iterator[Metric]:
        entries, totals = self._registry.index.ranks.values(), self._registry.ingest.shared.totals
        yield GaugeMetricFamily("kv_conductor_registered_workers", "Ranks in the index.", len(entries))
        blocks = GaugeMetricFamily("kv_conductor_index_blocks", "Blocks held, summed over ranks.", labels=["tier"])
        for tier, name in enumerate(TIER_NAMES):
            blocks.add_metric([name], sum(len(entry.cache.tiers[tier]) for entry in entries))
        yield blocks
        events = CounterMetricFamily("kv_conductor_events", "Events received.", labels=["source", "status"])
        for source in ("zmq", "pool", "http"):
            events.add_metric([source, "applied"], totals[f"{source}_applied"])
            events.add_metric([source, "error"], totals[f"{source}_garbled"])
        yield events
        anomalies = CounterMetricFamily(
            "kv_conductor_event_seq_anomalies", "Breaks in the sequence numbers.", labels=["source", "kind"]
        )
        sequencers = [each.subscription.sequencer for each in self._registry.ingest.by_rank.values()]
        anomalies.add_metric(["zmq", "gap"], totals["past_gaps"] + sum(each.gaps for each in sequencers))
        anomalies.add_metric(["zmq", "restart"], totals["past_restarts"] + sum(each.restarts for each in sequencers))
        yield anomalies
        yield CounterMetricFamily("kv_conductor_zmq_reconnects", "Streams connected again.", totals["reconnects"])
