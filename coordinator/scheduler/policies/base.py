"""What a policy is given and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from coordinator.config.schema import Scheduling
from coordinator.core.placement import Reason
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.load.rank_state import RankState
from coordinator.scheduler.load.speed import PrefillModel
from coordinator.scheduler.load.table import LoadTable


@dataclass(slots=True)
class ScoringContext:
    """All that a policy may look at besides the prompt."""

    table: LoadTable
    by_slot: Mapping[int, RankState]
    speed: PrefillModel
    cache: CacheView
    contention: float
    """The share of the model's recent requests that found their rank busy."""
    now: float


@dataclass(slots=True)
class ScoredChoice:
    """One request's cost on every rank, and the rank chosen so far."""

    hits: CacheHits
    context: ScoringContext
    costs: Floats
    best_slots: list[int]
    state: RankState

    def own_seconds(self) -> float:
        """The request's predicted prefill on the chosen rank."""
        return self.state.prefill_seconds(self.hits.tokens, self.hits.cached.item(self.state.slot))


class Policy(ABC):
    """Gives every rank a cost for a request. The cheapest wins, and ties go to the rank that has waited longest."""

    queues: ClassVar[bool] = False
    """Whether requests are held back while their rank is busy. Slices and overload protection need the queue."""
    uses_cache: ClassVar[bool] = False
    """Whether cached tokens affect the score. If so, they do not count towards a rank's `active_tokens`."""
    blind_reason: ClassVar[Reason] = "load"
    """The reason given for its placements if it does not use the cache."""

    def __init__(self, settings: Scheduling) -> None:
        self.settings = settings

    @abstractmethod
    def score(self, hits: CacheHits, context: ScoringContext) -> Floats:
        """Seconds by slot. Ranks that are not eligible are left out afterwards, whatever their cost."""

    def pick(self, choice: ScoredChoice) -> RankState:
        """May overrule the cheapest rank. It must change nothing, since it also runs for explanations and waiters."""
        return choice.state

    def pick_on_arrival(self, choice: ScoredChoice) -> RankState:
        """May overrule `pick`, and may remember the request: it runs exactly once for each."""
        return choice.state

    def recompute_weight(self, context: ScoringContext) -> float:
        """How many seconds of waiting a move to another rank must save for each second of prefill that it adds."""
        return 1.0
