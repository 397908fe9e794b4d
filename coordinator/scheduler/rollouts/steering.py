"""Decides once, when a request arrives, which instances it should keep away from.

The policy then chooses among the rest. Should they all go out of service while it waits, it takes any other.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import replace

from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import EligibleRanks
from coordinator.scheduler.rollouts.drain import Drain
from coordinator.scheduler.rollouts.residence import Residence, Residences
from coordinator.scheduler.rollouts.split import Split
from coordinator.scheduler.selection import Selector

MAX_OPENINGS = 65_536
SAME_END_SECONDS = 0.1
"""The end of a drain is converted from another clock each time that the fleet is sent."""


class Steering:
    """Gives canaries their share of new conversations, keeps conversations where they began, and drains instances."""

    def __init__(self, selector: Selector) -> None:
        self.models: set[str] = set()
        """Those with a canary or a drain. The requests of others need no steering."""
        self._selector = selector
        self._residences = Residences(selector.ledger, selector.cache)
        self._instances: dict[str, Instance] = {}
        self._drains: dict[str, Drain] = {}
        self._splits: defaultdict[Hashable, Split] = defaultdict(Split)
        self._began_on: OrderedDict[tuple[str, str | None, int], str] = OrderedDict()
        """By model, salt and opening, one of the instances to which a chat's first turn was steered."""

    def set_fleet(self, instances: Sequence[Instance], now: float) -> None:
        self._instances = {each.id: each for each in instances if each.state == "serving"}
        self.models = {
            each.model
            for each in self._instances.values()
            if each.traffic_share is not None or each.drain_ends is not None
        }
        before, self._drains = self._drains, {}
        for each in instances:
            if each.drain_ends is not None:
                drain = before.get(each.id)
                if drain is None or abs(drain.ends - each.drain_ends) > SAME_END_SECONDS:
                    drain = Drain(now, each.drain_ends)
                self._drains[each.id] = drain
        if not self.models:
            self._splits.clear()
            self._began_on.clear()

    def steer(self, request: PlacementRequest, now: float, remember: bool = True) -> PlacementRequest:
        """The request with `passed_over` filled in. Unless told to `remember` it, this changes nothing."""
        if request.only_instance is not None or (hits := self._selector.look_up(request)) is None:
            return request
        prefilling = self._prefilling(hits, now, remember)
        if remember and (content := request.content) is not None and not content.follow_up:
            self._began_on[request.model, request.salt, content.opening] = prefilling[0].id
            if len(self._began_on) > MAX_OPENINGS:
                self._began_on.popitem(last=False)
        passed_over = _ranks_outside(hits.eligible, prefilling)
        for pair, decoders in hits.eligible.decoders.items():
            # A decode rank is chosen for its load, so it holds no conversation, and each request counts as new.
            split = self._splits[request.model, pair]
            passed_over += _ranks_outside(decoders, split.choose(self._members(decoders), remember))
        return replace(request, passed_over=passed_over) if passed_over else request

    def _prefilling(self, hits: CacheHits, now: float, remember: bool) -> Sequence[Instance]:
        """The instances that may compute the prompt."""
        request, able = hits.request, self._members(hits.eligible)
        if (residence := self._residences.find(hits, remember)) is not None:
            homes = [each for each in able if each.id in residence.instances]
            if lasting := [each for each in homes if each.drain_ends is None]:
                return _with_peers(lasting, able)
            if not self._moves(request, residence, homes, able, now, remember):
                return _with_peers(homes, able)
        content = request.content
        if residence is None and content is not None and content.follow_up:
            # A short chat has no whole block of its own yet.
            began_on = self._began_on.get((request.model, request.salt, content.opening))
            if homes := [each for each in able if each.id == began_on and each.drain_ends is None]:
                return _with_peers(homes, able)
        return self._splits[request.model, request.route == "other"].choose(able, remember)

    def _moves(
        self,
        request: PlacementRequest,
        residence: Residence,
        homes: Sequence[Instance],
        able: Sequence[Instance],
        now: float,
        remember: bool,
    ) -> bool:
        if all(each.drain_ends is not None for each in able):
            return False
        longest = max((self._drains[each.id] for each in homes), key=lambda drain: drain.ends)
        return longest.moves(request, residence, now, remember)

    def _members(self, eligible: EligibleRanks) -> list[Instance]:
        return [self._instances[name] for name in dict.fromkeys(name for name, _ in eligible.slots)]


def _with_peers(homes: Sequence[Instance], able: Sequence[Instance]) -> Sequence[Instance]:
    """Load may move a conversation between the instances that are not canaries, but never to or from a canary."""
    if all(each.traffic_share is not None for each in homes):
        return homes
    return [*homes, *(each for each in able if each.traffic_share is None and each.drain_ends is None)]


def _ranks_outside(eligible: EligibleRanks, instances: Iterable[Instance]) -> tuple[RankId, ...]:
    names = {each.id for each in instances}
    return tuple(rank for rank in eligible.slots if rank[0] not in names)
