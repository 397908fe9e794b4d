"""The x-kv-* headers, which tell a client where its request went and why."""

from collections.abc import Iterable
from functools import lru_cache, partial
from urllib.parse import quote

from coordinator.config.schema import Config
from coordinator.core.fleet import Instance, RankId

_RANK = "x-kv-instance: %s\r\nx-kv-dp-rank: %d\r\n%s"
_HIT = "x-kv-predicted-cached-tokens: %d\r\nx-kv-reason: %s\r\n"
_in_header = lru_cache(4096)(partial(quote, safe=":[]/@+=,"))


class RoutingHeaders:
    """Writes as many of the headers as this fleet's clients may see."""

    def __init__(self, config: Config, instances: Iterable[Instance]) -> None:
        self._enabled = config.listen.routing_headers
        # Where events do not show salts, a predicted hit could betray another tenant's prompt.
        self._hides_hits = any(key.cache_salt for key in config.api_keys) and not all(
            each.profile.events.shows_salt for each in instances
        )

    def lines(self, rank: RankId, cached_tokens: int, reason: str, differs: str | None = None) -> bytes:
        if not self._enabled:
            return b""
        hit = "" if self._hides_hits else _HIT % (cached_tokens, reason)
        if hit and differs:
            hit += f"x-kv-rendering-differs: {_in_header(differs)}\r\n"
        return (_RANK % (_in_header(rank[0]), rank[1], hit)).encode()
