"""The scheduler's interface. Match, choice and reservation are one step, so a burst cannot pile onto one rank."""

import math
from collections.abc import Hashable, Iterable
from typing import Literal

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import EngineLoad, Instance, RankId
from coordinator.core.placement import Outcome, Placement, PlacementRequest, RankLoad, Refusal
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.load.rank_state import DETACHED, RankState
from coordinator.scheduler.policies import Score, congestion
from coordinator.scheduler.queue.queue import Queue, Waiter, ready_at
from coordinator.scheduler.queue.timers import Timers
from coordinator.scheduler.selection import ScoredChoice, Selector

Decision = tuple[Hashable, Placement | Refusal]

MAX_RETRY_AFTER_SECONDS = 60.0


class Scheduler:
    """Keys name attempts and can be anything hashable. Call `poll` after every other call and at `next_poll`."""

    def __init__(self, settings: Scheduling, cache: CacheView, score: Score | None = None) -> None:
        """`score` stands in for the configured policy, for comparisons."""
        self._selector = Selector(settings, cache, score)
        self._ledger = self._selector.ledger
        self._reservations = self._selector.reservations
        self._queue = Queue()
        self._timers = Timers()
        self._outdated: dict[Hashable, None] = {}
        self._decided: dict[Hashable, Placement | Refusal] = {}

    def configure(self, settings: Scheduling) -> None:
        self._selector.configure(settings)

    def set_fleet(self, instances: Iterable[Instance], now: float) -> None:
        """The cache view must already know these instances. Open reservations outlive any change."""
        waiters = self._queue.unlist_all()
        self._selector.set_fleet(list(instances))
        for waiter in waiters:
            self._retry(waiter, now)

    def place(self, key: Hashable, request: PlacementRequest, now: float) -> Placement | Refusal | None:
        """None means that the request is queued, and `poll` will give its answer."""
        selector = self._selector
        if key in self._ledger.reservations or key in self._queue.waiters:
            self.release(key, Outcome(succeeded=False), now)
        selector.expire(now)
        choice = selector.choose(request, now)
        if choice is None:
            return Refusal("no_instance")
        selector.spread(choice)
        if selector.shadow:
            selector.shadow.compare(choice.hits, choice.context, choice.state.slot)
        if not self._holds(key, choice, now):
            return self._send(key, choice, 0.0)
        if len(self._queue.waiters) > selector.settings.max_queue_length:
            last = self._queue.least_urgent()
            loser = last if last.request.priority > request.priority else self._queue.waiters[key]
            self._refuse(loser, "queue_full", now)
        return self._decided.pop(key, None)

    def prefill_done(self, key: Hashable, now: float) -> None:
        if reservation := self._ledger.reservations.get(key):
            self._reservations.prefilled(reservation, now, seen=True)
            self._wake(reservation.state, now)

    def release(self, key: Hashable, outcome: Outcome, now: float) -> None:
        """Ends an attempt, or cancels one that is queued. Unknown keys are ignored."""
        self._decided.pop(key, None)
        if reservation := self._ledger.reservations.pop(key, None):
            frees_rank = reservation.tokens_left
            self._reservations.close(reservation, outcome, now)
            if frees_rank:
                self._wake(reservation.state, now)
        elif waiter := self._queue.waiters.get(key):
            self._queue.remove(waiter)
            self._wake(waiter.home, now)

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
        if prefilled:
            self._reservations.prefilled(reservation, now, seen=False)

    def report_load(self, loads: Iterable[EngineLoad], now: float) -> None:
        for load in loads:
            if state := self._ledger.ranks.get((load.instance, load.dp_rank)):
                state.take_report(load, now)

    def blocks_stored(self, rank: RankId, now: float) -> None:
        """Call it after the cache view has applied the events."""
        if state := self._ledger.ranks.get(rank):
            prefilling = len(state.prefilling)
            self._reservations.blocks_stored(state, now)
            if len(state.prefilling) < prefilling:
                self._wake(state, now)

    def poll(self, now: float) -> list[Decision]:
        """The answers for queued requests that are due."""
        queue = self._queue
        if not queue.waiters and not self._decided:
            return []
        if not self._selector.predicting:
            for waiter in queue.unlist_all():
                self._retry(waiter, now)
        for rank in self._timers.take_due(now):
            if state := self._ledger.ranks.get(rank):
                self._feed(state, now)
        self._refresh_outdated(now)
        while queue.waiters and self._first_deadline() <= now:
            self._refuse(queue.oldest(), "queue_timeout", now)
        if not queue.waiters:
            self._timers.clear()
        decided, self._decided = self._decided, {}
        return list(decided.items())

    def next_poll(self) -> float | None:
        return min(self._first_deadline(), self._timers.earliest()) if self._queue.waiters else None

    def explain(self, request: PlacementRequest, now: float) -> Placement | None:
        """Where the request would go, with every candidate. It reserves nothing and takes no turn."""
        self._selector.expire(now)
        choice = self._selector.choose(request, now, listed=self._ledger.width)
        return None if choice is None else self._selector.describe(choice, 0.0)

    def rank_load(self, rank: RankId, now: float) -> RankLoad:
        self._selector.expire(now)
        state = self._ledger.ranks.get(rank)
        if state is None:
            return RankLoad()
        self._reservations.settle(state, now)
        return state.load(len(self._queue.of_rank(rank)), now)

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

    def shadow_totals(self) -> dict[str, float]:
        return dict(self._selector.shadow.totals) if self._selector.shadow else {}

    def _holds(self, key: Hashable, choice: ScoredChoice, arrived: float) -> bool:
        """Queues the request if its rank has enough to do."""
        state, hits, now = choice.state, choice.hits, choice.context.now
        line = self._queue.of_rank(state.rank)
        if not (line or state.prefilling) or not self._selector.may_hold(choice):
            return False
        seconds = choice.own_seconds()
        if not line and ready_at(state, seconds, 0.0) <= now:
            return False
        weight = congestion(choice.context.contention)
        recheck_at = math.nextafter(now + max(now - arrived, seconds), math.inf)
        self._queue.add(
            Waiter(key, hits.request, arrived, state, seconds, hits.eligible, hits.cached, weight, recheck_at)
        )
        self._wake(state, now)
        return True

    def _retry(self, waiter: Waiter, now: float, ready: RankState | None = None) -> None:
        """Matches a waiter afresh, since caches have changed. `ready` is a rank that has asked for it."""
        self._queue.unlist(waiter)
        choice = self._selector.choose(waiter.request, now)
        if choice is None:
            self._decided[waiter.key] = Refusal("no_instance")
        else:
            cached = choice.hits.cached
            if ready and ready.rank in choice.hits.eligible.slots and cached[ready.slot] >= cached[choice.state.slot]:
                choice.state = ready
            if choice.state is not ready and self._holds(waiter.key, choice, waiter.arrived):
                return
            self._decided[waiter.key] = self._send(waiter.key, choice, now - waiter.arrived)
        self._queue.remove(waiter)

    def _send(self, key: Hashable, choice: ScoredChoice, queued_seconds: float) -> Placement:
        placement = self._selector.commit(key, choice, queued_seconds)
        if self._queue.waiters:
            for waiter in self._queue.helped_by(choice.hits.request, placement.cached_tokens, choice.state):
                self._outdated[waiter.key] = None
        return placement

    def _refresh_outdated(self, now: float) -> None:
        """A waiter that was long and cold when it came may now be a short hit, and should not wait like a long one."""
        while self._outdated:
            if waiter := self._queue.waiters.get(self._outdated.popitem()[0]):
                self._wake(waiter.home, now)
                self._retry(waiter, now)

    def _feed(self, state: RankState, now: float) -> None:
        """Gives the rank the most urgent requests that suit it, whichever rank they were waiting for."""
        if state.instance is None or state.slot == DETACHED:
            return
        tried: set[Hashable] = set()
        while waiter := self._queue.next_for(state, state.instance.model, tried, now):
            when = ready_at(state, waiter.seconds, state.table.queued_seconds.item(state.slot))
            recheck_at = max(state.late_after, waiter.recheck_at) if waiter.home is state else math.inf
            if min(when, recheck_at) > now:
                self._wake(state, min(when, recheck_at))
                return
            tried.add(waiter.key)
            home = waiter.home
            self._retry(waiter, now, ready=state if when <= now else None)
            if home is not state:
                self._wake(home, now)
            self._refresh_outdated(now)
        if (when := ready_at(state, math.inf, 0.0)) > now:
            self._wake(state, when)

    def _wake(self, state: RankState, when: float) -> None:
        if self._queue.waiters:
            self._timers.set(state.rank, when)

    def _first_deadline(self) -> float:
        return self._queue.oldest().arrived + self._selector.settings.max_queue_seconds

    def _refuse(self, waiter: Waiter, cause: Literal["queue_full", "queue_timeout"], now: float) -> None:
        backlog_seconds = waiter.home.load(1, now).backlog_seconds
        retry_after_seconds = min(max(backlog_seconds, 1.0), MAX_RETRY_AFTER_SECONDS)
        self._decided[waiter.key] = Refusal(cause, retry_after_seconds)
        self._queue.remove(waiter)
        self._wake(waiter.home, now)
