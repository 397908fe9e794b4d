"""Reads from a reply how many prompt tokens were cached, where an engine may leave out a count of zero."""

from collections.abc import Iterable

from coordinator.core.fleet import Instance
from engine_adapters.apis import Api


class CachedCounts:
    """Tells a missing count that means zero from one that means an engine started without the flag to report it."""

    def __init__(self) -> None:
        self._reporting: set[tuple[str, float | None]] = set()
        """By id and start time, the instances that have given a count on a route that omits zeros."""

    def keep_only(self, instances: Iterable[Instance]) -> None:
        self._reporting &= {(instance.id, instance.started) for instance in instances}

    def read(self, instance: Instance, api: Api, reply: bytes) -> int | None:
        cached = api.cached_tokens(reply)
        if api.route not in instance.profile.omits_zero_cached:
            return cached
        if cached is not None:
            self._reporting.add((instance.id, instance.started))
            return cached
        reports = instance.reports_cached_tokens or (instance.id, instance.started) in self._reporting
        # A stream has usage only if its client asked for it.
        return 0 if reports and api.output_tokens(reply) is not None else None
