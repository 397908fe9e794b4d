"""The filter: which ranks may take a request."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from coordinator.core.fitness import why_unfit
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import PlacementRequest

Floats = NDArray[np.float64]
Pairing = tuple[str, str]

MAX_REMEMBERED_RESULTS = 256


@dataclass(slots=True, eq=False)
class EligibleRanks:
    """The ranks that may take a request. Requests with the same needs share one of these."""

    slots: dict[RankId, int]
    exclusion_cost: Floats
    """By slot: 0 for a member and infinity for any other rank, to be added to costs."""
    dialects: dict[str, int]
    """A mask of the members that speak each dialect."""
    capacities_known: bool
    decoders: dict[Pairing, "EligibleRanks"] = field(default_factory=dict)
    """Empty unless the members only prefill."""


def pairing(instance: Instance) -> Pairing:
    return instance.handoff, instance.group


class RankFilter:
    """Finds the eligible ranks for a request, and remembers the answer until the fleet changes."""

    def __init__(self, instances: Sequence[Instance], slots: Mapping[RankId, int], width: int) -> None:
        self._instances = instances
        self._slots = slots
        self._width = width
        self._context_limits = sorted({each.max_model_len for each in instances if each.max_model_len})
        self._known: dict[tuple[object, ...], EligibleRanks | None] = {}

    def for_request(self, request: PlacementRequest) -> EligibleRanks | None:
        too_short = bisect_left(self._context_limits, request.prompt_tokens)
        key = (
            request.model,
            request.route,
            request.adapter,
            request.salt is None,
            request.handoff,
            request.only_instance,
            request.avoid,
            too_short,
        )
        try:
            return self._known[key]
        except KeyError:
            if len(self._known) >= MAX_REMEMBERED_RESULTS:
                self._known.clear()
        able = self._able(request)
        # If the prompt fits nowhere, an engine says so better than we could.
        roomy = [instance for instance in able if request.prompt_tokens <= (instance.max_model_len or np.inf)]
        eligible = self._known[key] = self._avoiding(roomy, request) or self._avoiding(able, request)
        return eligible

    def _able(self, request: PlacementRequest) -> list[Instance]:
        able = [
            instance
            for instance in self._instances
            if instance.model == request.model
            and not why_unfit(instance, request)
            and any(rank.available for rank in instance.ranks)
            and (
                instance.state in ("serving", "cordoned", "draining")
                if instance.id == request.only_instance
                else instance.state == "serving"
            )
        ]
        if request.adapter is not None and any(request.adapter in instance.adapters for instance in able):
            return [instance for instance in able if request.adapter in instance.adapters]
        return able

    def _avoiding(self, able: Sequence[Instance], request: PlacementRequest) -> EligibleRanks | None:
        """Leaves out the instances that failed, or else just the ranks that failed, as far as others remain."""
        failed = frozenset(request.avoid)
        names = {name for name, _ in failed}
        siblings = frozenset((each.id, rank.dp_rank) for each in able if each.id in names for rank in each.ranks)
        if eligible := self._by_role(able, request, siblings):
            return eligible
        # Each role gives way on its own: a lone prefill instance must not bring back the decode rank that failed.
        shunned: set[RankId] = set()
        for role in ("mixed", "prefill", "decode"):
            ranks = self._ranks((instance for instance in able if instance.role == role), frozenset()).keys()
            shunned |= next((ranks & worse for worse in (siblings, failed) if ranks - worse), set())
        return self._by_role(able, request, frozenset(shunned)) or self._by_role(able, request, frozenset())

    def _by_role(
        self, able: Sequence[Instance], request: PlacementRequest, without: frozenset[RankId]
    ) -> EligibleRanks | None:
        wanted = [instance for instance in able if request.only_instance in (None, instance.id)]
        if request.handoff:
            decoding = [instance for instance in able if instance.role == "decode"]
            decoders = {
                pair: eligible
                for pair in set(map(pairing, decoding))
                if (
                    eligible := self._eligible(
                        [instance for instance in decoding if pairing(instance) == pair], without
                    )
                )
            }
            prefilling = [instance for instance in wanted if instance.role == "prefill"]
            if eligible := self._eligible(
                [instance for instance in prefilling if pairing(instance) in decoders], without
            ):
                eligible.decoders = decoders
                return eligible
        mixed = self._eligible([instance for instance in wanted if instance.role == "mixed"], without)
        if mixed is None and (not request.handoff or request.only_instance is not None):
            return self._eligible(wanted, without)
        return mixed

    def _ranks(self, instances: Iterable[Instance], without: frozenset[RankId]) -> dict[RankId, Instance]:
        return {
            (instance.id, rank.dp_rank): instance
            for instance in instances
            for rank in instance.ranks
            if rank.available and (instance.id, rank.dp_rank) not in without
        }

    def _eligible(self, instances: Sequence[Instance], without: frozenset[RankId]) -> EligibleRanks | None:
        ranks = self._ranks(instances, without)
        if not ranks:
            return None
        slots = {rank: self._slots[rank] for rank in ranks}
        exclusion_cost = np.full(self._width, np.inf)
        exclusion_cost[list(slots.values())] = 0.0
        dialects: dict[str, int] = {}
        for rank, instance in ranks.items():
            dialects[instance.dialect] = dialects.get(instance.dialect, 0) | 1 << slots[rank]
        return EligibleRanks(slots, exclusion_cost, dialects, all(instance.capacity_tokens for instance in instances))
