"""Filter, score and pick, then reserve or queue: one step, so that a burst cannot pile onto one rank."""

import heapq
import math
from collections.abc import Hashable, Iterable

import numpy as np

from coordinator.config.schema import Scheduling
from coordinator.fleet.view import EngineLoad, Instance, RankId
from coordinator.scheduler import verdict
from coordinator.scheduler.bookings import Bookings
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.ledger import Account, Ledger
from coordinator.scheduler.overlay import Overlay
from coordinator.scheduler.policies import POLICIES, Score, Situation, kv_occupancy, pick
from coordinator.scheduler.pools import Floats, Pools, pairing
from coordinator.scheduler.prospect import Prospect, look_up
from coordinator.scheduler.queue import Queue, Waiter, ready_at
from coordinator.scheduler.shadow import Shadow
from coordinator.scheduler.speed import attention_pairs
from coordinator.scheduler.types import Demand, Outcome, Placement, RankLoad, Refusal

Decision = tuple[Hashable, Placement | Refusal]

LISTED_CANDIDATES = 3
LOOK_AHEAD = 32


class Scheduler:
    """Keys name attempts and can be anything hashable. Call `poll` after every other call and at `next_poll`."""

    def __init__(self, settings: Scheduling, cache: CacheView, score: Score | None = None) -> None:
        """`score` stands in for the configured policy's formula, for comparisons."""
        self._settings = settings
        self._cache = cache
        self._score = score
        self._ledger = Ledger()
        self._overlay = Overlay()
        self._bookings = Bookings(self._ledger, self._overlay, cache)
        self._pools = Pools((), {}, self._ledger.width)
        self._queue = Queue()
        self._shadow = Shadow(POLICIES[settings.shadow_policy]) if settings.shadow_policy else None
        self._alarms: list[tuple[float, RankId]] = []
        self._alarm_of: dict[RankId, float] = {}
        self._decided: dict[Hashable, Placement | Refusal] = {}
        self._requeue = False

    def configure(self, settings: Scheduling) -> None:
        if settings.shadow_policy != self._settings.shadow_policy:
            self._shadow = Shadow(POLICIES[settings.shadow_policy]) if settings.shadow_policy else None
        self._requeue |= settings.policy != self._settings.policy
        self._settings = settings

    def set_fleet(self, instances: Iterable[Instance], now: float) -> None:
        """The cache view must already know these instances. Open reservations outlive any change."""
        fleet = list(instances)
        ranks = [(instance.id, rank.dp_rank) for instance in fleet for rank in instance.ranks]
        slots = {rank: self._cache.slot(rank) for rank in ranks}
        for waiter in self._queue.waiters.values():
            self._queue.step_out(waiter)
        self._ledger.set_fleet(fleet, slots)
        self._pools = Pools(fleet, slots, self._ledger.width)
        self._place_waiters_afresh(now)

    def place(self, key: Hashable, demand: Demand, now: float) -> Placement | Refusal | None:
        """None means that the request is queued, and `poll` will give its answer."""
        if key in self._ledger.tickets or key in self._queue.waiters:
            self.release(key, Outcome(succeeded=False), now)
        self._overlay.expire(now)
        self._ledger.expire_reports(now)
        answer = self._try(key, demand, now, now, arriving=True)
        if answer is None and len(self._queue.waiters) > self._settings.max_queue_length:
            newcomer, last = self._queue.waiters[key], self._queue.least_urgent()
            loser = last if last is not None and last.demand.priority > demand.priority else newcomer
            refusal = Refusal("queue_full", self._retry_after(loser, now))
            self._queue.remove(loser)
            if loser is newcomer:
                return refusal
            self._decided[loser.key] = refusal
        return answer

    def prefill_done(self, key: Hashable, now: float) -> None:
        if ticket := self._ledger.tickets.get(key):
            self._bookings.prefilled(ticket, now, seen=True)
            self._wake(ticket.account, now)

    def release(self, key: Hashable, outcome: Outcome, now: float) -> None:
        self._decided.pop(key, None)
        if ticket := self._ledger.tickets.pop(key, None):
            self._bookings.close(ticket, outcome, now)
            self._wake(ticket.account, now)
        elif waiter := self._queue.waiters.get(key):
            self._queue.remove(waiter)
            self._wake(waiter.home, now)

    def announce(self, key: Hashable, demand: Demand, placement: Placement, prefilled: bool, now: float) -> None:
        """Takes on an attempt that was placed elsewhere. Repeating it changes nothing."""
        if waiter := self._queue.waiters.get(key):
            self._queue.remove(waiter)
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
        waiters = self._queue.waiters
        if not waiters and not self._decided:
            return []
        if self._requeue:
            self._place_waiters_afresh(now)
        due = []
        while self._alarms and self._alarms[0][0] <= now:
            when, rank = heapq.heappop(self._alarms)
            if self._alarm_of.get(rank) == when:
                del self._alarm_of[rank]
                due.append(rank)
        for rank in due:
            if account := self._ledger.accounts.get(rank):
                self._feed(account, now)
        while waiters and (oldest := next(iter(waiters.values()))).arrived + self._settings.max_queue_seconds <= now:
            self._decided[oldest.key] = Refusal("queue_timeout", self._retry_after(oldest, now))
            self._queue.remove(oldest)
            self._wake(oldest.home, now)
        if not waiters:
            self._alarms.clear()
            self._alarm_of.clear()
        decided, self._decided = self._decided, {}
        return list(decided.items())

    def next_poll(self) -> float | None:
        if not self._queue.waiters:
            return None
        timeout = next(iter(self._queue.waiters.values())).arrived + self._settings.max_queue_seconds
        return min(timeout, self._alarms[0][0]) if self._alarms else timeout

    def explain(self, demand: Demand, now: float) -> Placement | None:
        self._overlay.expire(now)
        pool = self._pools.for_demand(demand)
        if pool is None:
            return None
        prospect = look_up(demand, pool, self._cache, self._overlay)
        costs, slot = self._choose(prospect, self._situation(demand, now))
        return self._placement(prospect, costs, slot, 0.0, None)

    def rank_load(self, rank: RankId, now: float) -> RankLoad:
        account = self._ledger.accounts.get(rank)
        if account is None:
            return RankLoad()
        self._ledger.expire_reports(now)
        self._bookings.settle(account, now)
        return account.load(len(self._queue.of_rank(rank)), now)

    @property
    def queue_length(self) -> int:
        return len(self._queue.waiters)

    def shadow_totals(self) -> dict[str, float]:
        return dict(self._shadow.totals) if self._shadow else {}

    def _situation(self, demand: Demand, now: float) -> Situation:
        ledger = self._ledger
        return Situation(ledger.columns, ledger.curves[demand.model], self._cache, self._settings.kv_affinity, now)

    def _choose(self, prospect: Prospect, situation: Situation) -> tuple[Floats, int]:
        costs = (self._score or POLICIES[self._settings.policy])(prospect, situation) + prospect.pool.barred
        slot = pick(costs, situation.columns.turn)
        if self._predicting and prospect.cached[slot] < prospect.longest:
            idle = not situation.columns.sequences[prospect.pool.barred == 0].any()
            if idle and prospect.host is None and prospect.disk is None:
                slot = pick(np.where(prospect.cached == prospect.longest, costs, math.inf), situation.columns.turn)
        return costs, slot

    @property
    def _predicting(self) -> bool:
        return self._settings.policy == "predicted_latency" and self._score is None

    def _try(
        self,
        key: Hashable,
        demand: Demand,
        arrived: float,
        now: float,
        *,
        arriving: bool = False,
        ready: Account | None = None,
    ) -> Placement | Refusal | None:
        """Places the request, or lines it up. `ready` is a rank that has asked for it."""
        pool = self._pools.for_demand(demand)
        if pool is None:
            return Refusal("no_instance")
        prospect = look_up(demand, pool, self._cache, self._overlay)
        situation = self._situation(demand, now)
        costs, slot = self._choose(prospect, situation)
        if arriving and self._shadow:
            self._shadow.compare(prospect, situation, slot)
        if ready is not None and ready.rank in pool.slots and prospect.cached[ready.slot] >= prospect.cached[slot]:
            slot = ready.slot
        account = self._ledger.by_slot[slot]
        if account is not ready and self._may_hold(account, demand):
            cached = prospect.cached.item(slot)
            seconds = account.seconds(prospect.tokens - cached, attention_pairs(prospect.tokens, cached))
            if self._queue.of_rank(account.rank) or ready_at(account, seconds, 0.0) > now:
                self._queue.line_up(Waiter(key, demand, arrived, account, seconds, pool, prospect.cached))
                self._wake(account, now)
                return None
        placement = self._placement(prospect, costs, slot, now - arrived, LISTED_CANDIDATES)
        by_cache = self._settings.policy in ("predicted_latency", "kv_cache_affinity")
        ticket = self._bookings.open(key, demand, placement, placement.cached_tokens if by_cache else 0, now)
        ticket.promised_tokens = placement.candidates[0].cached_tokens
        return placement

    def _may_hold(self, account: Account, demand: Demand) -> bool:
        """Holding needs a known speed and a known rank."""
        return (
            self._predicting
            and account.curve.trusted
            and demand.route != "other"
            and account.instance is not None
            and account.instance.can_pin(demand.route)
        )

    def _placement(
        self, prospect: Prospect, costs: Floats, slot: int, queued_seconds: float, listed: int | None
    ) -> Placement:
        ledger, account = self._ledger, self._ledger.by_slot[slot]
        decode_rank = None
        if prospect.pool.decoders and account.instance is not None:
            occupancy = kv_occupancy(prospect.pool.decoders[pairing(account.instance)], ledger.columns)
            decode_rank = ledger.by_slot[pick(occupancy, ledger.columns.turn)].rank
        return Placement(
            account.rank,
            verdict.reason(prospect, slot, self._settings.policy),
            int(prospect.cached.item(slot)),
            decode_rank,
            verdict.miss_cause(prospect, slot, self._bookings.keys_for(account, prospect.demand), ledger, self._cache),
            queued_seconds,
            verdict.candidates(prospect, costs, slot, ledger, self._cache, listed),
        )

    def _retry(self, waiter: Waiter, now: float, ready: Account | None = None) -> None:
        self._queue.step_out(waiter)
        answer = self._try(waiter.key, waiter.demand, waiter.arrived, now, ready=ready)
        if answer is not None:
            self._queue.remove(waiter)
            self._decided[waiter.key] = answer

    def _place_waiters_afresh(self, now: float) -> None:
        self._requeue = False
        for waiter in sorted(self._queue.waiters.values(), key=lambda each: each.demand.priority):
            self._retry(waiter, now)

    def _feed(self, account: Account, now: float) -> None:
        """Gives the rank the most urgent requests that suit it, whichever rank they were waiting for."""
        if account.instance is None or account.slot < 0:
            return
        tried: set[Hashable] = set()
        while waiter := self._next_for(account, tried):
            when = ready_at(account, waiter.seconds, account.columns.queued_seconds.item(account.slot))
            if when > now:
                self._wake(account, when)
                return
            tried.add(waiter.key)
            home = waiter.home
            self._retry(waiter, now, ready=account)
            if home is not account:
                self._wake(home, now)

    def _next_for(self, account: Account, tried: set[Hashable]) -> Waiter | None:
        assert account.instance is not None
        columns, slot = account.columns, account.slot
        for *_, waiter in self._queue.of_model(account.instance.model)[:LOOK_AHEAD]:
            home = waiter.home
            if home is account:
                return waiter
            if waiter.key in tried or account.rank not in waiter.pool.slots:
                continue
            lost_seconds = (waiter.cached[home.slot] - waiter.cached[slot]) * account.curve.b
            gain = columns.queued_seconds[home.slot] - waiter.seconds - columns.queued_seconds[slot]
            if lost_seconds <= 0 or 8 * lost_seconds < gain:
                return waiter
        own = self._queue.of_rank(account.rank)
        return own[0][3] if own else None

    def _wake(self, account: Account, when: float) -> None:
        if self._queue.waiters and when < self._alarm_of.get(account.rank, math.inf):
            self._alarm_of[account.rank] = when
            heapq.heappush(self._alarms, (when, account.rank))

    def _retry_after(self, waiter: Waiter, now: float) -> float:
        return min(max(waiter.home.load(1, now).backlog_seconds, 1.0), 60.0)
