"""A front end's own metrics. The supervisor adds them up across front ends."""

from collections.abc import Collection
from functools import partial
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from coordinator.core.placement import AnyMissCause, Reason
from coordinator.core.records import Divergence, FailureCause, Fallback, MetricFamily
from coordinator.telemetry.instance_metrics import InstanceMetrics
from coordinator.telemetry.team_metrics import TeamMetrics

Continued = Literal["continued", "unsafe", "failed"]

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class ModelMetrics:
    """One model's series, looked up once rather than for each request."""

    def __init__(self, metrics: "FrontEndMetrics", model: str) -> None:
        self.first_token = metrics.first_token.labels(model)
        self.duration = metrics.duration.labels(model)
        self.queued = metrics.queued.labels(model)
        self.prompt_tokens = metrics.prompt_tokens.labels(model)
        self.predicted_cached = metrics.predicted_cached.labels(model)
        self.reported_cached = metrics.reported_cached.labels(model)
        self.reported_prompt = metrics.reported_prompt.labels(model)
        self.sliced = metrics.sliced.labels(model)
        self.misses = {cause: metrics.misses.labels(model, cause) for cause in get_args(AnyMissCause)}
        self.placements = {reason: metrics.placements.labels(model, reason) for reason in get_args(Reason)}


class FrontEndMetrics:
    """The counters and histograms of one front end."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="kv_coordinator", registry=registry)
        histogram = partial(Histogram, namespace="kv_coordinator", registry=registry, buckets=_SECONDS)
        model = ["model"]
        self.requests = counter("requests", "Finished requests; 499 if the client left.", ["model", "route", "status"])
        self.first_token = histogram("time_to_first_token_seconds", "From a whole request to its first token.", model)
        self.duration = histogram("request_duration_seconds", "From a whole request to the end of its reply.", model)
        self.queued = histogram("queue_seconds", "Time in the conductor's queue.", model)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests.", model)
        self.predicted_cached = counter("predicted_cached_tokens", "Prompt tokens expected to be cached.", model)
        self.reported_cached = counter("reported_cached_tokens", "Prompt tokens that engines found cached.", model)
        self.reported_prompt = counter("reported_prompt_tokens", "Prompt tokens where cached ones are reported.", model)
        self.sliced = counter("sliced_tokens", "Prompt tokens that were prefilled ahead in slices.", model)
        self.placements = counter("placements", "Attempts placed, by the reason for the choice.", ["model", "reason"])
        self.misses = counter("cache_misses", "Requests that missed the cache, by cause.", ["model", "cause"])
        place = ["model", "key", "part"]
        self.diverged = counter("diverged_requests", "Prompts that repeat a recent one after differing early.", place)
        self.diverged_tokens = counter("diverged_tokens", "About how many cached tokens those prompts lost.", place)
        self.fallbacks = counter("fallbacks", "Requests routed without full knowledge of the caches.", ["reason"])
        self.retries = counter("retries", "Further attempts, by what ended the one before.", ["cause"])
        self.continued = counter("continued_streams", "Broken streams, by what became of them.", ["result"])
        self.open_requests = Gauge("kv_coordinator_open_requests", "Requests in progress.", registry=registry)
        self.teams = TeamMetrics(registry, _SECONDS)
        self.instances = InstanceMetrics(_SECONDS)
        self.by_model: dict[str, ModelMetrics] = {}
        # A series that first appears with a count above zero hides that count from rate().
        for metric, values in ((self.fallbacks, Fallback), (self.retries, FailureCause), (self.continued, Continued)):
            for value in get_args(values):
                metric.labels(value)

    def of(self, model: str) -> ModelMetrics:
        return self.by_model.get(model) or self.by_model.setdefault(model, ModelMetrics(self, model))

    def count_divergence(self, model: str, team: str, divergence: Divergence) -> None:
        if model in self.by_model:
            key = self.teams.label(team)
            self.diverged.labels(model, key, divergence.role).inc()
            self.diverged_tokens.labels(model, key, divergence.role).inc(divergence.lost_tokens)

    def keep_only(self, models: Collection[str]) -> None:
        for model in models:
            self.of(model)
        without_model = (self.fallbacks, self.retries, self.continued)
        for model in [each for each in self.by_model if each not in models]:
            del self.by_model[model]
            for metric in vars(self).values():
                if isinstance(metric, Counter | Histogram) and metric not in without_model:
                    metric.remove_by_labels({"model": model})

    def families(self) -> list[MetricFamily]:
        return [
            MetricFamily(
                family.name,
                family.type,
                family.documentation,
                [(each.name, each.labels, each.value) for each in family.samples if not each.name.endswith("_created")],
            )
            for family in self._registry.collect()
        ] + self.instances.families()
