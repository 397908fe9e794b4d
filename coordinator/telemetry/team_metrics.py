"""The metrics that name a team: its usage, its time to first token and its refusals."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from coordinator.core.records import RequestRecord
from coordinator.core.usage import UsageKind

MAX_UNLISTED_TEAMS = 256
"""Teams that only a gateway names have series of their own up to this many. The rest share those of OTHERS."""
OTHERS = "(other)"
MAX_IDLE_PAIRS = 1000
"""With more pairs of a team and a model than this, a pair's series appear with its first request."""
REFUSALS = (
    *("rate_limit_exceeded", "token_limit_exceeded", "too_many_open_requests", "wait_too_long"),
    *("model_not_allowed", "queue_full", "queue_timeout"),
)
_KINDS: tuple[UsageKind, ...] = get_args(UsageKind)


class TeamMetrics:
    """Keeps these series for a bounded set of teams. Requests that come with no key have the empty name."""

    def __init__(self, registry: CollectorRegistry, buckets: Iterable[float]) -> None:
        counter = partial(Counter, namespace="kv_coordinator", registry=registry)
        labels = ["key", "model", "kind"]
        self._usage = counter("usage_tokens", "Tokens that requests are charged for, as engines count them.", labels)
        self._estimated = counter("usage_estimated_tokens", "The part of the usage that no engine reported.", labels)
        self._refusals = counter("key_refusals", "Requests that a limit or the queue refused.", ["key", "cause"])
        self._first_token = Histogram(
            "kv_coordinator_key_time_to_first_token_seconds",
            "From a whole request to its first token.",
            ["key"],
            registry=registry,
            buckets=tuple(buckets),
        )
        self._listed: set[str] = set()
        self._first_tokens: dict[str, Histogram] = {}
        """Has every team that has series."""
        self._pairs: dict[tuple[str, str], list[tuple[Counter, Counter]]] = {}

    def configure(self, teams: Collection[str], models: Collection[str]) -> None:
        """A team that has left the config keeps its series, so that the last of its usage is still scraped."""
        self._listed = set(teams) or {""}
        for team, model in [pair for pair in self._pairs if pair[1] not in models]:
            del self._pairs[team, model]
            for kind in _KINDS:
                self._usage.remove(team, model, kind)
                self._estimated.remove(team, model, kind)
        # A series that first appears with a count above zero hides that count from increase().
        for team in self._listed:
            self.label(team)
            for model in models if len(self._listed) * len(models) <= MAX_IDLE_PAIRS else ():
                self._pair(team, model)

    def count(self, record: RequestRecord, model: str | None, first_token_seconds: float | None) -> None:
        """`model` is None unless the request's is in the fleet."""
        refused = record.error in REFUSALS
        if record.output_tokens is None and not refused:
            return
        team = self.label(record.key_name or "")
        if refused:
            self._refusals.labels(team, record.error).inc()
        if first_token_seconds is not None:
            self._first_tokens[team].observe(first_token_seconds)
        if record.output_tokens is not None and model is not None:
            counts = (record.prompt_tokens, record.cached_tokens, record.output_tokens)
            for kind, tokens, (usage, estimated) in zip(_KINDS, counts, self._pair(team, model), strict=True):
                if tokens:
                    usage.inc(tokens)
                    if kind in record.estimated:
                        estimated.inc(tokens)

    def label(self, team: str) -> str:
        known = self._first_tokens
        if team not in known and team not in self._listed and len(known) >= len(self._listed) + MAX_UNLISTED_TEAMS:
            team = OTHERS
        if team not in known:
            known[team] = self._first_token.labels(team)
            for cause in REFUSALS:
                self._refusals.labels(team, cause)
        return team

    def _pair(self, team: str, model: str) -> list[tuple[Counter, Counter]]:
        if (series := self._pairs.get((team, model))) is None:
            series = self._pairs[team, model] = [
                (self._usage.labels(team, model, kind), self._estimated.labels(team, model, kind)) for kind in _KINDS
            ]
        return series
