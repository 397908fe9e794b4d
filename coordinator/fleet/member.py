"""All that is known of one instance."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from coordinator.config.schema import InstanceConfig, ModelConfig
from coordinator.core.fleet import Instance, InstanceState
from coordinator.core.overrides import CORDON, DRAIN, LABELS, TRAFFIC_SHARE, Overrides
from coordinator.fleet.breaker import Breaker
from coordinator.fleet.liveness import Liveness
from coordinator.fleet.resolve import Resolution
from coordinator.fleet.token_check import TokenVerdict
from engine_adapters.discovery.facts import EngineFacts

MemberState = Literal[InstanceState, "sleeping"]


class Wanted(NamedTuple):
    """An instance as a source asks for it."""

    instance: InstanceConfig
    model: str | None = None
    """If absent, it joins the model that the engine serves."""
    settings: ModelConfig | None = None
    """The config's entry under which it was listed."""
    drain_ends: float | None = None
    """The Unix time by which it must have drained, if its source is about to stop it."""


@dataclass(eq=False)
class Member:
    """One instance of the fleet, with its settings, what it told us and its health."""

    id: str
    source: str
    wanted: Wanted
    facts: EngineFacts | None = None
    resolution: Resolution | None = None
    """Set once the engine has answered and its model is known. Until then front ends do not hear of it."""
    liveness: Liveness = field(default_factory=Liveness)
    breaker: Breaker = field(default_factory=Breaker)
    tokens: TokenVerdict = field(default_factory=TokenVerdict)
    hybrid_model: bool = False
    restarted_at: float | None = None
    """When we noticed a restart, for an engine that does not tell its start time."""
    accepted_names: tuple[str, ...] = ()
    """The engine's own names for its model, as they were when we last took it to serve `wanted.model`."""
    cordoned: bool = False
    draining: bool = False
    drain_ends: float | None = None
    """The Unix time at which its gradual drain ends, and it becomes `draining`."""
    traffic_share: float | None = None
    labels: dict[str, str] = field(default_factory=dict)
    asleep: bool = False
    settled: bool = False
    """False until its first probe fails; and from each time that it comes up until its token comparison ends."""
    error: str | None = None

    @property
    def model(self) -> str | None:
        return self.resolution.instance.model if self.resolution else self.wanted.model

    @property
    def served_names(self) -> tuple[str, ...]:
        return (self.facts and self.facts.served_names) or ()

    @property
    def serves_another_model(self) -> bool:
        """It is listed under one model, and has come back without that name and with a new one as its first.

        Its further names prove nothing: engines of different models may share one, such as "default".
        """
        model, names = self.wanted.model, self.served_names
        return (
            bool(model and self.accepted_names and names)
            and model not in names
            and (names[0] not in self.accepted_names)
        )

    @property
    def dp_ranks(self) -> list[int]:
        return [rank.dp_rank for rank in self.resolution.instance.ranks] if self.resolution else []

    @property
    def state(self) -> MemberState:
        if self.liveness.state == "down" or self.resolution is None:
            return "down"
        if self.asleep:
            return "sleeping"
        if self.draining:
            return "draining"
        if self.cordoned or self.serves_another_model:
            return "cordoned"
        return "tripped" if self.liveness.state == "failing" or self.breaker.whole.is_open else "serving"

    @property
    def is_leaving(self) -> bool:
        return self.draining or self.drain_ends is not None

    @property
    def shown_state(self) -> MemberState:
        """In a gradual drain it still serves its conversations, but operators are told that it is draining."""
        state = self.state
        return "draining" if state == "serving" and self.is_leaving else state

    def accept_names(self) -> None:
        """From now on, the names that the engine gives count as those of its model."""
        self.accepted_names = self.served_names or self.accepted_names

    def take_overrides(self, overrides: Overrides) -> None:
        """Sets what operators can change, from their changes and from what its source asks for."""
        name, settings = self.id, self.wanted.instance
        self.cordoned = bool(overrides.get(CORDON, name, bool))
        ends = filter(None, (overrides.get(DRAIN, name, float), self.wanted.drain_ends))
        self.drain_ends = min(ends, default=None)
        # A change holds only while the source has the value that it replaced, so that a new file wins.
        share = overrides.get(TRAFFIC_SHARE, name, tuple[float | None, float | None])
        self.traffic_share = share[0] if share and share[1] == settings.traffic_share else settings.traffic_share
        labels = overrides.get(LABELS, name, tuple[dict[str, str], dict[str, str]])
        self.labels = labels[0] if labels and labels[1] == settings.labels else settings.labels

    def published(self) -> Instance | None:
        if self.resolution is None:
            return None
        instance = self.resolution.instance
        available, state = self.breaker.is_available, self.state
        return replace(
            instance,
            # A request that reached the engine as it fell asleep would hang, so it is moved as from one that is down.
            state="down" if state == "sleeping" else state,
            ranks=tuple(rank if available(rank.dp_rank) else replace(rank, available=False) for rank in instance.ranks),
            dialect=instance.dialect + self.tokens.dialect_suffix,
            token_source=self.tokens.source,
            hybrid=instance.hybrid or self.hybrid_model,
            started=self.restarted_at if instance.started is None else instance.started,
            traffic_share=self.traffic_share,
            drain_ends=self.drain_ends,
        )
