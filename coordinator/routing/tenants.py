"""Which team a request belongs to, with its request rate, its models and its cache salt."""

import hashlib
import math
import re
from collections.abc import Sequence

from msgspec.structs import replace

from coordinator.config.schema import ClientKey
from coordinator.config.teams import UNLISTED, teams_of
from coordinator.core.errors import RoutingError
from coordinator.routing.limits import limit_headers
from coordinator.routing.token_bucket import TokenBucket

_engines_accept = re.compile(r"[^/@\\\0]{1,128}").fullmatch
"""vLLM refuses any other salt, since its cache backends put salts in names and paths."""
UNNAMED = "unnamed"
"""The team of a request that a gateway with no key of its own has not named."""
MAX_NAME_BYTES = 128
MAX_BUCKETS = 10_000


class ApiKeys:
    """Recognises each client's team, by its key or a gateway's word, and holds it to its request rate."""

    def __init__(self) -> None:
        self.team_header = b""
        """Empty if there is none."""
        self._teams: dict[str, ClientKey] = {}
        self._keys: dict[bytes, ClientKey] = {}
        self._buckets: dict[str, TokenBucket] = {}

    @property
    def are_checked(self) -> bool:
        return bool(self._keys)

    @property
    def listed_teams(self) -> list[str]:
        return [name for name in self._teams if name != UNLISTED or not self.team_header]

    def configure(self, keys: Sequence[ClientKey], team_header: str | None = None) -> None:
        self.team_header = (team_header or "").lower().encode()
        self._teams = teams = teams_of(keys)
        # Looking keys up by digest keeps the time that a lookup takes from revealing a key's first bytes.
        self._keys = {hashlib.sha256(key.key.encode()).digest(): teams[key.name] for key in keys if key.key}

    def identify(
        self, authorization: bytes | None, api_key_header: bytes | None, named_team: bytes | None = None
    ) -> ClientKey | None:
        """The settings of the request's team; None if there are no teams. Raises RoutingError."""
        if not self._keys:
            return self._team(_team_name(named_team) if named_team else UNNAMED) if self.team_header else None
        scheme, _, bearer = (authorization or b"").partition(b" ")
        for offered in (bearer.strip() if scheme.lower() == b"bearer" else None, api_key_header):
            if offered and (key := self._keys.get(hashlib.sha256(offered).digest())):
                return self._team(_team_name(named_team)) if named_team and key.gateway else key
        raise RoutingError("invalid_api_key", 'send a valid API key as "Authorization: Bearer KEY" or "x-api-key: KEY"')

    def admit(self, key: ClientKey, now: float) -> None:
        bucket = self._bucket(key)
        if bucket is not None and not bucket.take(now):
            message = f"team {key.name!r} may send {bucket.rate:g} requests a second"
            error = RoutingError("rate_limit_exceeded", message, bucket.seconds_until_next())
            error.headers = self.rate_headers(key)
            raise error

    def used_elsewhere(self, name: str, now: float, requests: int = 1) -> None:
        """Counts requests that `admit` has not: another front end's, or the further prompts of a batch."""
        if (bucket := self._bucket(self._team(name))) is not None:
            bucket.add(-requests, now)

    def rate_headers(self, key: ClientKey) -> dict[str, str]:
        if (bucket := self._bucket(key)) is None:
            return {}
        return limit_headers("requests", bucket.size, bucket.level, (bucket.size - bucket.level) / bucket.rate)

    def _team(self, name: str) -> ClientKey:
        if (team := self._teams.get(name)) is not None:
            return team
        return replace(self._teams[UNLISTED], name=name) if UNLISTED in self._teams else ClientKey(name=name)

    def _bucket(self, key: ClientKey) -> TokenBucket | None:
        if (rate := key.requests_per_second) is None:
            return None
        size, bucket = key.burst or math.ceil(rate), self._buckets.pop(key.name, None)
        if bucket is None or (bucket.rate, bucket.size) != (rate, size):
            bucket = TokenBucket(rate, size)
        if len(self._buckets) >= MAX_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        self._buckets[key.name] = bucket
        return bucket


def _team_name(header: bytes) -> str:
    name = header.decode(errors="surrogateescape").strip()
    if not name or len(header) > MAX_NAME_BYTES or not name.isprintable():
        raise RoutingError("invalid_request", f"a team's name must be printable UTF-8 of up to {MAX_NAME_BYTES} bytes")
    return name


def may_use(key: ClientKey | None, model: str, adapter: str | None = None) -> bool:
    """A model's name allows its adapters too."""
    return key is None or key.models is None or model in key.models or adapter in key.models


def check_model(key: ClientKey | None, model: str, adapter: str | None) -> None:
    if key is not None and not may_use(key, model, adapter):
        message = f"team {key.name!r} may not use model {adapter or model!r}; it may use: {', '.join(key.models or ())}"
        raise RoutingError("model_not_allowed", message)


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
