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
        self._placer = Selector(settings, cache, score)
        self._ledger = self._placer.ledger
        self._bookings = self._placer.bookings
        self._queue = Queue()
        self._alarms = Timers()
        self._outdated: dict[Hashable, None] = {}
        self._decided: dict[Hashable, Placement | Refusal] = {}

    def configure(self, settings: Scheduling) -> None:
        self._placer.configure(settings)

    def set_fleet(self, instances: Iterable[Instance], now: float) -> None:
        """The cache view must already know these instances. Open reservations outlive any change."""
        waiters = self._queue.disband()
        self._placer.set_fleet(list(instances))
        for waiter in waiters:
            self._retry(waiter, now)

    def place(self, key: Hashable, demand: PlacementRequest, now: float) -> Placement | Refusal | None:
        """None means that the request is queued, and `poll` will give its answer."""
        placer = self._placer
        if key in self._ledger.tickets or key in self._queue.waiters:
            self.release(key, Outcome(succeeded=False), now)
        placer.expire(now)
        quote = placer.quote(demand, now)
        if quote is None:
            return Refusal("no_instance")
        placer.spread(quote)
        if placer.shadow:
            placer.shadow.compare(quote.prospect, quote.situation, quote.account.slot)
        if not self._holds(key, quote, now):
            return self._send(key, quote, 0.0)
        if len(self._queue.waiters) > placer.settings.max_queue_length:
            last = self._queue.least_urgent()
            loser = last if last.demand.priority > demand.priority else self._queue.waiters[key]
            self._refuse(loser, "queue_full", now)
        return self._decided.pop(key, None)

    def prefill_done(self, key: Hashable, now: float) -> None:
        if ticket := self._ledger.tickets.get(key):
            self._bookings.prefilled(ticket, now, seen=True)
            self._wake(ticket.account, now)

    def release(self, key: Hashable, outcome: Outcome, now: float) -> None:
        """Ends an attempt, or cancels one that is queued. Unknown keys are ignored."""
        self._decided.pop(key, None)
        if ticket := self._ledger.tickets.pop(key, None):
            frees_rank = not ticket.prefilled
            self._bookings.close(ticket, outcome, now)
            if frees_rank:
                self._wake(ticket.account, now)
        elif waiter := self._queue.waiters.get(key):
            self._queue.remove(waiter)
            self._wake(waiter.home, now)

    def announce(
        self, key: Hashable, demand: PlacementRequest, placement: Placement, prefilled: bool, now: float
    ) -> None:
        """Takes on an attempt that was placed elsewhere. Repeating it changes nothing."""
        if key in self._queue.waiters:
            self.release(key, Outcome(succeeded=False), now)
        ticket = self._ledger.tickets.get(key)
        if ticket is None:
            ticket = self._bookings.open(key, demand, placement, placement.cached_tokens, now)
            ticket.timed = False
        if prefilled:
            self._bookings.prefilled(ticket, now, seen=False)

    def report_load(self, loads: Iterable[EngineLoad], now: float) -> None:
        for load in loads:
            if account := self._ledger.accounts.get((load.instance, load.dp_rank)):
                account.take_report(load, now)

    def blocks_stored(self, rank: RankId, now: float) -> None:
        """Call it after the cache view has applied the events."""
        if account := self._ledger.accounts.get(rank):
            prefilling = len(account.prefilling)
            self._bookings.blocks_stored(account, now)
            if len(account.prefilling) < prefilling:
                self._wake(account, now)

    def poll(self, now: float) -> list[Decision]:
        """The answers for queued requests that are due."""
        queue = self._queue
        if not queue.waiters and not self._decided:
            return []
        if not self._placer.predicting:
            for waiter in queue.disband():
                self._retry(waiter, now)
        for rank in self._alarms.take_due(now):
            if account := self._ledger.accounts.get(rank):
                self._feed(account, now)
        self._refresh_outdated(now)
        while queue.waiters and self._first_deadline() <= now:
            self._refuse(queue.oldest(), "queue_timeout", now)
        if not queue.waiters:
            self._alarms.clear()
        decided, self._decided = self._decided, {}
        return list(decided.items())

    def next_poll(self) -> float | None:
        return min(self._first_deadline(), self._alarms.earliest()) if self._queue.waiters else None

    def explain(self, demand: PlacementRequest, now: float) -> Placement | None:
        """Where the request would go, with every candidate. It reserves nothing and takes no turn."""
        self._placer.expire(now)
        quote = self._placer.quote(demand, now, listed=self._ledger.width)
        return None if quote is None else self._placer.describe(quote, 0.0)

    def rank_load(self, rank: RankId, now: float) -> RankLoad:
        self._placer.expire(now)
        account = self._ledger.accounts.get(rank)
        if account is None:
            return RankLoad()
        self._bookings.settle(account, now)
        return account.load(len(self._queue.of_rank(rank)), now)

    def generating_rank(self, key: Hashable) -> RankId | None:
        ticket = self._ledger.tickets.get(key)
        return (ticket.decoder or ticket.account).rank if ticket else None

    def only_decodes(self, rank: RankId) -> bool:
        """Its events are then about output, and no decision waits for them."""
        account = self._ledger.accounts.get(rank)
        return account is not None and account.in_flight > 0 and not self._bookings.awaits_blocks(account)

    @property
    def queue_length(self) -> int:
        return len(self._queue.waiters)

    def shadow_totals(self) -> dict[str, float]:
        return dict(self._placer.shadow.totals) if self._placer.shadow else {}

    def _holds(self, key: Hashable, quote: ScoredChoice, arrived: float) -> bool:
        """Queues the request if its rank has enough to do."""
        account, prospect, now = quote.account, quote.prospect, quote.situation.now
        line = self._queue.of_rank(account.rank)
        if not (line or account.prefilling) or not self._placer.may_hold(quote):
            return False
        seconds = quote.own_seconds()
        if not line and ready_at(account, seconds, 0.0) <= now:
            return False
        weight = congestion(quote.situation.contention)
        doubt_at = math.nextafter(now + max(now - arrived, seconds), math.inf)
        self._queue.line_up(
            Waiter(key, prospect.demand, arrived, account, seconds, prospect.pool, prospect.cached, weight, doubt_at)
        )
        self._wake(account, now)
        return True

    def _retry(self, waiter: Waiter, now: float, ready: RankState | None = None) -> None:
        """Matches a waiter afresh, since caches have changed. `ready` is a rank that has asked for it."""
        self._queue.step_out(waiter)
        quote = self._placer.quote(waiter.demand, now)
        if quote is None:
            self._decided[waiter.key] = Refusal("no_instance")
        else:
            cached = quote.prospect.cached
            if ready and ready.rank in quote.prospect.pool.slots and cached[ready.slot] >= cached[quote.account.slot]:
                quote.account = ready
            if quote.account is not ready and self._holds(waiter.key, quote, waiter.arrived):
                return
            self._decided[waiter.key] = self._send(waiter.key, quote, now - waiter.arrived)
        self._queue.remove(waiter)

    def _send(self, key: Hashable, quote: ScoredChoice, queued_seconds: float) -> Placement:
        placement = self._placer.commit(key, quote, queued_seconds)
        if self._queue.waiters:
            for waiter in self._queue.helped_by(quote.prospect.demand, placement.cached_tokens, quote.account):
                self._outdated[waiter.key] = None
        return placement

    def _refresh_outdated(self, now: float) -> None:
        """A waiter that was long and cold when it came may now be a short hit, and should not wait like a long one."""
        while self._outdated:
            if waiter := self._queue.waiters.get(self._outdated.popitem()[0]):
                self._wake(waiter.home, now)
                self._retry(waiter, now)

    def _feed(self, account: RankState, now: float) -> None:
        """Gives the rank the most urgent requests that suit it, whichever rank they were waiting for."""
        if account.instance is None or account.slot == DETACHED:
            return
        tried: set[Hashable] = set()
        while waiter := self._queue.next_for(account, account.instance.model, tried, now):
            when = ready_at(account, waiter.seconds, account.columns.queued_seconds.item(account.slot))
            doubt_at = max(account.late_after, waiter.doubt_at) if waiter.home is account else math.inf
            if min(when, doubt_at) > now:
                self._wake(account, min(when, doubt_at))
                return
            tried.add(waiter.key)
            home = waiter.home
            self._retry(waiter, now, ready=account if when <= now else None)
            if home is not account:
                self._wake(home, now)
            self._refresh_outdated(now)
        if (when := ready_at(account, math.inf, 0.0)) > now:
            self._wake(account, when)

    def _wake(self, account: RankState, when: float) -> None:
        if self._queue.waiters:
            self._alarms.set(account.rank, when)

    def _first_deadline(self) -> float:
        return self._queue.oldest().arrived + self._placer.settings.max_queue_seconds

    def _refuse(self, waiter: Waiter, cause: Literal["queue_full", "queue_timeout"], now: float) -> None:
        backlog_seconds = waiter.home.load(1, now).backlog_seconds
        retry_after_seconds = min(max(backlog_seconds, 1.0), MAX_RETRY_AFTER_SECONDS)
        self._decided[waiter.key] = Refusal(cause, retry_after_seconds)
        self._queue.remove(waiter)
        self._wake(waiter.home, now)
