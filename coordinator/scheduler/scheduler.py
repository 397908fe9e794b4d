"""The scheduler's interface. Match, choice and reservation are one step, so a burst cannot pile onto one rank."""

from collections.abc import Hashable, Iterable

from coordinator.config.schema import Scheduling
from coordinator.core.demand import PromptDemand
from coordinator.core.fleet import EngineLoad, Instance, RankId
from coordinator.core.placement import (
    Outcome,
    Placement,
    PlacementRequest,
    RankLoad,
    Refusal,
    Slice,
    SliceStatus,
    TeamQueue,
)
from coordinator.scheduler.autoscaling.meter import DemandMeter
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.decode_alone import sooner_alone
from coordinator.scheduler.load.full_reports import learn_limits
from coordinator.scheduler.policies.base import Policy
from coordinator.scheduler.queue.dispatcher import Decision, Dispatcher
from coordinator.scheduler.queue.order import Order, shortest_first
from coordinator.scheduler.rollouts.steering import Steering
from coordinator.scheduler.selection import Selector


class Scheduler:
    """Places requests on ranks and keeps track of them until they end.

    Keys name attempts and can be anything hashable. Call `poll` after every other call and at `next_poll`.
    """

    def __init__(
        self, settings: Scheduling, cache: CacheView, policy: Policy | None = None, order: Order = shortest_first
    ) -> None:
        """`policy` stands in for the one that the settings name."""
        self._selector = Selector(settings, cache, policy)
        self._conversations = cache.conversations
        self._steering = Steering(self._selector)
        self._ledger = self._selector.ledger
        self._reservations = self._selector.reservations
        self._dispatcher = Dispatcher(self._selector, order)
        self._queue = self._dispatcher.queue
        self._meter = DemandMeter()

    def configure(self, settings: Scheduling) -> None:
        self._selector.configure(settings)

    def set_fleet(self, instances: Iterable[Instance], now: float) -> None:
        """The cache view must already know these instances. Open reservations outlive any change."""
        fleet, dispatcher = list(instances), self._dispatcher
        waiters = self._queue.unlist_all()
        self._selector.set_fleet(fleet, now)
        self._steering.set_fleet(fleet, now)
        dispatcher.slicer.set_fleet(fleet)
        for waiter in waiters:
            dispatcher.match_again(waiter, now)
        dispatcher.overload.keep_models(self._ledger.speeds)
        self._meter.keep_models(self._ledger.speeds)
        dispatcher.recent_teams.keep_models(self._ledger.speeds)

    def place(self, key: Hashable, request: PlacementRequest, now: float) -> Placement | Refusal | None:
        """None means that the request is queued. `poll` will give its slices, if it has any, and then its answer."""
        selector = self._selector
        if key in self._ledger.reservations or key in self._queue.waiters:
            self.release(key, Outcome(succeeded=False), now)
        selector.expire(now)
        if request.model in self._steering.models:
            request = self._steering.steer(request, now)
        if (hits := selector.look_up(self._dispatcher.with_bounded_team(request))) is None:
            return Refusal("no_instance")
        self._meter.arrived(request, hits.longest, self._ledger.speeds[request.model], now)
        choice = selector.choose(hits, now)
        if hits.eligible.decoders and (alone := sooner_alone(selector, choice)):
            return self._dispatcher.commit(key, alone, 0.0)
        choice.state = selector.policy.pick_on_arrival(choice)
        if selector.shadow:
            selector.shadow.compare(hits, choice.context, choice.state.slot)
        return self._dispatcher.arrive(key, choice)

    def slice_done(self, key: Hashable, piece: Slice, outcome: Outcome, now: float) -> None:
        self._dispatcher.slice_done(key, piece, outcome, now)

    def prefill_done(self, key: Hashable, now: float) -> None:
        if reservation := self._ledger.reservations.get(key):
            self._reservations.prefilled(reservation, now, seen=True)
            if reservation.request.content is not None and self._conversations is not None:
                self._conversations.prefilled(key, now)
            self._dispatcher.wake(reservation.state, now)

    def release(self, key: Hashable, outcome: Outcome, now: float) -> None:
        """Ends an attempt and its slices, or cancels one that is queued. Unknown keys are ignored."""
        self._dispatcher.cancel(key, outcome, now)
        if reservation := self._ledger.reservations.pop(key, None):
            frees_rank, generator = reservation.tokens_left, reservation.decoder or reservation.state
            was_full = generator.admission.room <= 0
            self._reservations.close(reservation, outcome, now)
            if reservation.request.content is not None and self._conversations is not None:
                self._conversations.ended(key, outcome, reservation.stored, now)
            if frees_rank:
                self._dispatcher.wake(reservation.state, now)
            if was_full:
                self._dispatcher.room_made(generator, now)

    def announce(
        self, key: Hashable, request: PlacementRequest, placement: Placement, prefilled: bool, now: float
    ) -> None:
        """Takes on an attempt that was placed elsewhere. Repeating it changes nothing."""
        if key in self._queue.waiters:
            self.release(key, Outcome(succeeded=False), now)
        reservation = self._ledger.reservations.get(key)
        if reservation is None:
            reservation = self._reservations.open(key, request, placement, placement.cached_tokens, now)
            reservation.timed = False
            self._dispatcher.count_running(key, now)
            self._selector.remember(key, reservation, placement)
        if prefilled:
            self._reservations.prefilled(reservation, now, seen=False)

    def report_load(self, loads: Iterable[EngineLoad], now: float) -> None:
        for load in loads:
            if state := self._ledger.ranks.get((load.instance, load.dp_rank)):
                was_full = state.admission.room <= 0
                self._reservations.settle(state, now)
                learn_limits(state, load, now)
                state.take_report(load, now)
                if was_full:
                    self._dispatcher.room_made(state, now)

    def blocks_stored(self, rank: RankId, now: float) -> None:
        """Call it after the cache view has applied the events."""
        if state := self._ledger.ranks.get(rank):
            prefilling = len(state.prefilling)
            self._reservations.blocks_stored(state, now)
            if len(state.prefilling) < prefilling:
                self._dispatcher.wake(state, now)

    def poll(self, now: float) -> list[Decision]:
        """The slices and answers for queued requests that are due, in the order in which to send them."""
        return self._dispatcher.poll(now)

    def next_poll(self) -> float | None:
        return self._dispatcher.next_poll()

    def explain(self, request: PlacementRequest, now: float) -> Placement | None:
        """Where the request would go, with every candidate. It reserves nothing and takes no turn."""
        selector = self._selector
        selector.expire(now)
        if request.model in self._steering.models:
            request = self._steering.steer(request, now, remember=False)
        hits = selector.look_up(request)
        if hits is None:
            return None
        choice = selector.choose(hits, now, self._ledger.width)
        alone = sooner_alone(selector, choice) if hits.eligible.decoders else None
        return selector.describe(alone or choice, 0.0)

    def rank_load(self, rank: RankId, now: float) -> RankLoad:
        self._selector.expire(now)
        state = self._ledger.ranks.get(rank)
        if state is None:
            return RankLoad()
        self._reservations.settle(state, now)
        line = self._queue.of_rank(rank)
        return state.load(len(line), sum(entry.waiter.seconds for entry in line), now)

    def generating_rank(self, key: Hashable) -> RankId | None:
        reservation = self._ledger.reservations.get(key)
        return (reservation.decoder or reservation.state).rank if reservation else None

    def only_decodes(self, rank: RankId) -> bool:
        """Its events are then about output, and no decision waits for them."""
        state = self._ledger.ranks.get(rank)
        return state is not None and state.in_flight > 0 and not self._reservations.awaits_blocks(state)

    @property
    def queue_length(self) -> int:
        return len(self._queue.waiters)

    def teams(self, now: float) -> list[TeamQueue]:
        return self._queue.by_team(now)

    def deferred(self, model: str, now: float) -> tuple[int, int]:
        """How many of the model's requests are deferred, and the uncached tokens of those and of the refused."""
        return self._dispatcher.overload.waiting(model, now)

    def demands(self, now: float) -> list[PromptDemand]:
        return self._meter.demands(now)

    def slice_statuses(self, now: float) -> list[SliceStatus]:
        return self._dispatcher.slicer.statuses(now)

    def shadow_totals(self) -> dict[str, float]:
        return dict(self._selector.shadow.totals) if self._selector.shadow else {}
