"""What an engine's file must tell about it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.discovery.load import LoadReading, MetricNames, read_metrics
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import EngineProfile, Version

Replies = Mapping[str, bytes]
"""The body of each route that answered 200."""


class Remedies(NamedTuple):
    """What the doctor or a log line tells an operator to do about each fault."""

    events: str
    replay: str
    prefix_caching: str
    cached_tokens: str
    pinning: str
    handoff: str


class ClearRefusal(NamedTuple):
    """Why an engine did not clear its prefix cache."""

    reason: str
    is_busy: bool = False
    """Whether it may do so when its requests have ended."""


class EngineAdapter(ABC):
    """Everything that the coordinator knows about one inference engine; it parses replies and does no I/O."""

    name: str
    """The value of `engine` in the config, and of `owned_by` in the engine's /v1/models."""
    discovery_routes: tuple[str, ...]
    """Fetched when an instance joins or restarts, for `read_facts`."""
    older_routes: Mapping[str, str] = {}
    """For a discovery route that does not answer, the one that earlier releases have in its place."""
    recognised_by: str | None = None
    """The route by which `recognises` tells this engine, for releases that do not name it in /v1/models."""
    clear_cache_route: str | None = None
    """A POST to it empties the prefix cache of every rank."""
    metrics: MetricNames
    remedies: Remedies
    dialects: tuple[Dialect, ...]
    """Oldest first."""

    @abstractmethod
    def profile(self, release: Version) -> EngineProfile:
        """What this release can do. `profile_of` caches the result."""

    @abstractmethod
    def read_facts(self, facts: EngineFacts, replies: Replies) -> None:
        """Adds what the replies tell. It must not raise, whatever they hold."""

    def recognises(self, replies: Replies) -> bool:
        return False

    def read_load(self, route: str, body: bytes) -> LoadReading:
        """`route` is the `load_route` that `read_facts` chose."""
        return read_metrics(body, self.metrics)

    def read_clear_reply(self, status: int, body: bytes) -> ClearRefusal | None:
        """None if the engine has cleared its cache."""
        if status == 200:
            return None
        said = " ".join(body[:200].decode(errors="replace").split())
        advice = "; check the instance's api_key" if status in (401, 403) else ""
        return ClearRefusal(f"{self.clear_cache_route} answered {status}{f' ({said})' if said else ''}{advice}")

    def dialect(self, release: Version) -> Dialect:
        return next((each for each in reversed(self.dialects) if each.release <= release), self.dialects[0])
