"""What discovery found. None means that the engine did not tell."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine_adapters.discovery.addresses import Endpoint
from engine_adapters.profile import HandoffKind, PriorityOrder, Role


class Publisher(NamedTuple):
    """One rank's sockets as the engine names them: the ports include the rank, and a host may be a wildcard."""

    events: Endpoint
    replay: Endpoint | None = None


@dataclass
class EngineFacts:
    """What one engine has told about itself over HTTP."""

    engine: str | None = None
    version: str | None = None
    served_names: tuple[str, ...] | None = None
    adapters: tuple[str, ...] | None = None
    tokenizer: str | None = None
    max_model_len: int | None = None
    ranks: tuple[int, ...] | None = None
    """The deployment's ranks that this HTTP port serves. A pin counts from the first of them."""
    block_size: int | None = None
    capacity_tokens: int | None = None
    max_running: int | None = None
    """How many sequences one rank runs at once."""
    step_tokens: int | None = None
    """The most prompt tokens that a rank computes in one step."""
    publishers: dict[int, Publisher] | None = None
    """By rank. Empty if the engine said that it publishes no events."""
    prefix_caching: bool | None = None
    reports_cached_tokens: bool | None = None
    uses_model_sampling: bool | None = None
    """Whether sampling defaults come from the model's generation_config.json."""
    hybrid: bool | None = None
    role: Role | None = None
    handoff: HandoffKind | None = None
    group: str | None = None
    bootstrap_port: int | None = None
    priority_order: PriorityOrder | None = None
    output_parsers: bool | None = None
    parses_tools: bool | None = None
    started: float | None = None
    load_route: str | None = None

    origins: dict[str, str] = field(default_factory=dict)
    """The route that told each fact."""
    warnings: list[str] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)
    """Routes that timed out or failed, and may yet tell more."""

    def learn(self, route: str, **facts: Any) -> None:
        """The first route to tell a fact wins."""
        for name, value in facts.items():
            if value is not None and getattr(self, name) is None:
                setattr(self, name, value)
                self.origins[name] = route


def publishers_from(base: Publisher | None, ranks: Iterable[int]) -> dict[int, Publisher]:
    """Each rank's ports are those of `base` plus the rank."""
    if base is None:
        return {}
    return {rank: Publisher(base.events.plus(rank), base.replay and base.replay.plus(rank)) for rank in ranks}
