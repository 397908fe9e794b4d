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


def has_room(instance: Instance, prompt_tokens: int, output_tokens: int) -> bool:
    """Engines refuse a request whose prompt and `max_tokens` together are longer than the context."""
    if instance.role == "prefill" and instance.generates_alone:
        # It is asked for one token.
        output_tokens = 1
    # SGLang starts even with a cache smaller than its context. A hybrid model needs less than its prompt's length.
    capacity = None if instance.hybrid else instance.capacity_tokens
    return prompt_tokens + output_tokens <= (instance.max_model_len or np.inf) and prompt_tokens < (capacity or np.inf)


def _in_service(instances: Iterable[Instance], request: PlacementRequest) -> list[Instance]:
    return [
        instance
        for instance in instances
        if any(rank.available for rank in instance.ranks)
        and (
            instance.state in ("serving", "cordoned", "draining")
            if instance.id == request.only_instance
            else instance.state == "serving"
        )
    ]


class RankFilter:
    """Finds the eligible ranks for a request, and remembers the answer until the fleet changes."""

    def __init__(self, instances: Sequence[Instance], slots: Mapping[RankId, int], width: int) -> None:
        self._instances = instances
        self._slots = slots
        self._width = width
        self._limits = sorted(
            {size for each in instances for size in (each.max_model_len, each.capacity_tokens) if size}
        )
        self._known: dict[tuple[object, ...], EligibleRanks | None] = {}

    def for_request(self, request: PlacementRequest) -> EligibleRanks | None:
        # Each prompt of a batch has the whole context to itself, and the keys are those of the longest.
        prompt_tokens = request.keys[0].tokens if request.keys else request.prompt_tokens
        output_tokens = request.max_output_tokens or 1
        key = (
            request.model,
            request.route,
            request.adapter,
            request.salt is None,
            request.handoff,
            request.only_instance,
            request.among,
            request.avoid,
            request.passed_over,
            bisect_left(self._limits, prompt_tokens + 1),
            bisect_left(self._limits, prompt_tokens + output_tokens),
        )
        try:
            return self._known[key]
        except KeyError:
            if len(self._known) >= MAX_REMEMBERED_RESULTS:
                self._known.clear()
        eligible = self._known[key] = self._find(request, prompt_tokens, output_tokens)
        return eligible

    def _find(self, request: PlacementRequest, prompt_tokens: int, output_tokens: int) -> EligibleRanks | None:
        """If the only instances that could serve it are out of service, it gets none, and can be sent again later."""
        fit = [each for each in self._instances if each.model == request.model and not why_unfit(each, request)]
        if request.among is not None:
            allowed = frozenset(request.among)
            fit = [each for each in fit if each.id in allowed]
        if request.adapter is not None:
            fit = [each for each in fit if request.adapter in each.adapters] or fit
        for wanted_output in (output_tokens, 1):
            roomy = [each for each in fit if has_room(each, prompt_tokens, wanted_output)]
            if eligible := self._avoiding(_in_service(roomy, request), request):
                return eligible
            if request.only_instance is None and self._by_role(roomy, request, frozenset()):
                return None
        # If the prompt fits nowhere, an engine says so better than we could.
        return self._avoiding(_in_service(fit, request), request)

    def _avoiding(self, able: Sequence[Instance], request: PlacementRequest) -> EligibleRanks | None:
        """Leaves out the instances that failed, or else just the ranks that failed, as far as others remain."""
        failed = frozenset(request.avoid + request.passed_over)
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
