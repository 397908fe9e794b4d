"""Client keys, their rate limits and their cache salts."""

import hashlib
import math
import re
from collections.abc import Iterable

from coordinator.config.schema import ClientKey
from coordinator.core.errors import RoutingError
from coordinator.routing.token_bucket import TokenBucket

_engines_accept = re.compile(r"[^/@\\\0]{1,128}").fullmatch
"""vLLM refuses any other salt, since its cache backends put salts in names and paths."""


class ApiKeys:
    """Recognises clients by their keys, and holds each to its rate limit."""

    def __init__(self) -> None:
        self._keys: dict[bytes, ClientKey] = {}
        self._buckets: dict[str, TokenBucket] = {}

    def configure(self, keys: Iterable[ClientKey]) -> None:
        # Looking keys up by digest keeps the time that a lookup takes from revealing a key's first bytes.
        self._keys = {hashlib.sha256(key.key.encode()).digest(): key for key in keys}
        old, self._buckets = self._buckets, {}
        for key in self._keys.values():
            if (rate := key.requests_per_second) is not None:
                size = key.burst or math.ceil(rate)
                kept = old.get(key.name)
                self._buckets[key.name] = (
                    kept if kept and (kept.rate, kept.size) == (rate, size) else TokenBucket(rate, size)
                )

    def identify(self, authorization: bytes | None, api_key_header: bytes | None) -> ClientKey | None:
        """None if no keys are configured."""
        if not self._keys:
            return None
        scheme, _, bearer = (authorization or b"").partition(b" ")
        for offered in (bearer.strip() if scheme.lower() == b"bearer" else None, api_key_header):
            if offered and (key := self._keys.get(hashlib.sha256(offered).digest())):
                return key
        raise RoutingError("invalid_api_key", 'send a valid API key as "Authorization: Bearer KEY" or "x-api-key: KEY"')

    def admit(self, key: ClientKey, now: float) -> None:
        bucket = self._buckets.get(key.name)
        if bucket is not None and not bucket.take(now):
            message = f"this key may send {bucket.rate:g} requests a second"
            raise RoutingError("rate_limit_exceeded", message, bucket.seconds_until_next())

    def used_elsewhere(self, name: str, now: float) -> None:
        """Another front end admitted a request, which counts against the same limit."""
        if (bucket := self._buckets.get(name)) is not None:
            bucket.add(-1, now)


def tenant_of(key: ClientKey | None) -> str | None:
    """Keys with the same salt are one tenant. This name for it does not reveal the salt."""
    return None if key is None or key.cache_salt is None else hashlib.sha256(key.cache_salt.encode()).hexdigest()[:32]


def effective_salt(key: ClientKey | None, client_salt: str | None) -> str | None:
    """A tenant's own salts divide its cache further, and can never lead into another tenant's."""
    if key is None or key.cache_salt is None:
        return client_salt
    if client_salt is None and _engines_accept(key.cache_salt):
        return key.cache_salt
    return hashlib.sha256(f"{key.cache_salt}\0{client_salt or ''}".encode()).hexdigest()
