"""The fleet as the supervisor publishes it to front ends and conductors. Only `EngineAccess` is secret."""

from typing import Literal

from msgspec import Struct

from engine_adapters.engines import DEFAULT_ENGINE, Engine, profile_of
from engine_adapters.profile import EngineProfile, HandoffKind, PriorityOrder, Role, Route

BOOTSTRAP_PORT = 8998

RankId = tuple[str, int]
"""An instance's id and a DP rank."""

InstanceState = Literal["serving", "cordoned", "draining", "tripped", "down"]
"""Only `serving` takes new requests. Open ones run on, except when `down`: then front ends move them elsewhere."""

TokenSource = Literal["local", "engine", "none"]


class EventSource(Struct, frozen=True):
    """Complete ZMQ addresses: the host is filled in and the rank is already added to the ports."""

    endpoint: str
    replay_endpoint: str | None = None
    bind: bool = False


class Rank(Struct, frozen=True):
    """One data-parallel rank of an instance, with its own cache and its own events."""

    dp_rank: int
    pin: int
    """What to send to reach this rank. It differs from `dp_rank` behind vLLM's per-node ports."""
    events: EventSource | None = None
    available: bool = True


class Instance(Struct, frozen=True, kw_only=True):
    """One engine's HTTP address, with its ranks and all that routing needs to know of it."""

    id: str
    url: str
    model: str
    """The name that clients use."""
    ranks: tuple[Rank, ...]
    block_size: int
    """As configured or discovered. The conductor goes by the events where they differ."""
    engine: Engine = DEFAULT_ENGINE
    version: str | None = None
    state: InstanceState = "serving"
    role: Role = "mixed"
    served_names: tuple[str, ...] = ()
    """The engine's own names for the base model. If `model` is not among them, requests are sent under the first."""
    adapters: tuple[str, ...] = ()
    dialect: str = ""
    """Instances of a model that share this string turn a request into the same token ids."""
    token_source: TokenSource = "local"
    max_model_len: int | None = None
    capacity_tokens: int | None = None
    """The device cache of one rank."""
    max_running: int | None = None
    """How many sequences one rank runs at once. If None, the scheduler learns it."""
    step_tokens: int | None = None
    """The most prompt tokens that a rank computes in one step, if the engine says."""
    hybrid: bool = False
    """Whether a match is only an upper bound, as with sliding-window or state-space layers."""
    output_parsers: bool = False
    priority_order: PriorityOrder = "none"
    handoff: HandoffKind = "nixl"
    group: str = ""
    """Prefill and decode are paired only if their `handoff` and `group` are equal."""
    bootstrap_host: str | None = None
    bootstrap_port: int = BOOTSTRAP_PORT
    started: float | None = None
    """Changes when the engine is known to have restarted."""
    prefix_caching: bool = True
    reports_cached_tokens: bool = False
    """True only if the engine says that it does."""
    uses_model_sampling: bool = True
    """Whether sampling defaults come from the model's generation_config.json."""
    parses_tools: bool = True
    """False if the engine says that it has no tool parser, and would return a tool call as plain text."""
    traffic_share: float | None = None
    """A canary's share of the model's new conversations."""
    drain_ends: float | None = None
    """When its gradual drain ends: a Unix time, but by the scheduler's own clock there. Until then it is `serving`."""

    @property
    def profile(self) -> EngineProfile:
        return profile_of(self.engine, self.version)

    def can_pin(self, route: Route) -> bool:
        by_room = self.role == "prefill" and self.handoff == "bootstrap"
        return len(self.ranks) == 1 or by_room or self.profile.can_pin(route)

    def can_split(self, route: Route, batch: bool) -> bool:
        """For half of a pair. vLLM's connectors describe the blocks of one prompt; SGLang has a room for each."""
        return route in self.profile.split and (not batch or self.handoff == "bootstrap")

    @property
    def generates_alone(self) -> bool:
        """SGLang's halves refuse a request that comes without the other half. vLLM's compute all of it."""
        return self.role == "mixed" or self.handoff != "bootstrap"

    def obeys_salt(self, route: Route) -> bool:
        profile = self.profile
        return route in profile.salted or route in profile.salted_by_extra_key or not self.prefix_caching


class EngineLoad(Struct, frozen=True):
    """One rank's own account of its load, which includes traffic that did not pass through us."""

    instance: str
    dp_rank: int
    running: int
    waiting: int
    kv_usage: float | None = None


class EngineAccess(Struct, frozen=True):
    """What it takes to call an instance. Conductors are never sent it."""

    api_key: str | None = None
    ca_file: str | None = None
