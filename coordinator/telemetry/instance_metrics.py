"""Errors, first-token time and cached share by instance, by which a canary is judged.

They are plain numbers rather than the Prometheus client's objects, which would add a lock and a look-up to each count.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString

from coordinator.core.fleet import Instance
from coordinator.core.records import FailureCause, MetricFamily, RequestRecord

PREFIX = "kv_coordinator_instance_"
CLIENT_LEFT = 499


class InstanceCounts:
    """How the attempts on one instance have gone."""

    def __init__(self, instance: Instance, buckets: int) -> None:
        self.labels = {"model": instance.model, "engine_instance": instance.id}
        self.results = {"ok": 0, "rejected": 0, "failed": 0}
        self.first_tokens = [0] * buckets
        self.first_token_seconds = 0.0
        self.prompt_tokens = 0
        self.cached_tokens = 0


class InstanceMetrics:
    """One front end's counts for each instance of the fleet. Those of an instance go when it does."""

    def __init__(self, bucket_seconds: Sequence[float]) -> None:
        self._bounds = [*bucket_seconds, float("inf")]
        self._by_id: dict[str, InstanceCounts] = {}

    def keep_only(self, instances: Iterable[Instance]) -> None:
        before, self._by_id = self._by_id, {}
        for instance in instances:
            counts = before.get(instance.id)
            if counts is None or counts.labels["model"] != instance.model:
                counts = InstanceCounts(instance, len(self._bounds))
            self._by_id[instance.id] = counts

    def attempt_failed(self, instance: str, cause: FailureCause) -> None:
        """Looking for a stored response in vain, and running out of our own sockets, are not the engine's doing."""
        if cause not in ("not_held", "no_socket") and (counts := self._by_id.get(instance)) is not None:
            counts.results["rejected" if cause == "unsupported" else "failed"] += 1

    def count(self, record: RequestRecord, first_token_seconds: float | None) -> None:
        """Counts the last attempt of a request that has ended, unless it failed, in which case it has been counted."""
        if not record.attempts or (last := record.attempts[-1]).error is not None or record.status is None:
            return
        for name in (last.instance, last.decode_instance):
            if name is None or (counts := self._by_id.get(name)) is None:
                continue
            if record.status < CLIENT_LEFT:
                counts.results["ok" if record.status < 400 else "rejected"] += 1
            if len(record.attempts) > 1:
                # Its wait and its miss are the doing of the instance that failed.
                continue
            if first_token_seconds is not None:
                counts.first_tokens[bisect_left(self._bounds, first_token_seconds)] += 1
                counts.first_token_seconds += first_token_seconds
            if name == last.instance and record.reported_cached_tokens is not None:
                counts.prompt_tokens += record.prompt_tokens or 0
                counts.cached_tokens += min(record.reported_cached_tokens, record.prompt_tokens or 0)

    def families(self) -> list[MetricFamily]:
        results = MetricFamily(PREFIX + "requests", "counter", "Attempts on the instance, by how they ended.", [])
        waits = MetricFamily(PREFIX + "time_to_first_token_seconds", "histogram", "Of requests with one attempt.", [])
        prompt = MetricFamily(PREFIX + "prompt_tokens", "counter", "Prompt tokens where cached ones are reported.", [])
        cached = MetricFamily(PREFIX + "cached_tokens", "counter", "Prompt tokens that the instance found cached.", [])
        bounds = [floatToGoString(bound) for bound in self._bounds]  # type: ignore[no-untyped-call]
        for counts in self._by_id.values():
            labels = counts.labels
            for result, count in counts.results.items():
                results.samples.append((f"{results.name}_total", labels | {"result": result}, count))
            for bound, count in zip(bounds, accumulate(counts.first_tokens), strict=True):
                waits.samples.append((f"{waits.name}_bucket", labels | {"le": bound}, count))
            waits.samples.append((f"{waits.name}_count", labels, sum(counts.first_tokens)))
            waits.samples.append((f"{waits.name}_sum", labels, counts.first_token_seconds))
            prompt.samples.append((f"{prompt.name}_total", labels, counts.prompt_tokens))
            cached.samples.append((f"{cached.name}_total", labels, counts.cached_tokens))
        return [results, waits, prompt, cached]
