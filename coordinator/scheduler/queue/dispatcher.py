"""Moves requests from the queue to the ranks, whole or a slice at a time, as each rank becomes ready."""

import math
from collections.abc import Hashable
from typing import Literal

from msgspec.structs import replace

from coordinator.core.placement import Outcome, Placement, PlacementRequest, Refusal, Slice
from coordinator.scheduler.load.rank_state import DETACHED, RankState
from coordinator.scheduler.policies.base import ScoredChoice
from coordinator.scheduler.queue import turns
from coordinator.scheduler.queue.deadlines import Deadlines
from coordinator.scheduler.queue.order import Order
from coordinator.scheduler.queue.overload import OverloadGuard
from coordinator.scheduler.queue.pacing import BATCH_OVERHEADS, all_short, ready_at
from coordinator.scheduler.queue.queue import LOOK_AHEAD, Queue
from coordinator.scheduler.queue.recent_teams import RecentTeams
from coordinator.scheduler.queue.shares import chargeable_seconds
from coordinator.scheduler.queue.timers import Timers
from coordinator.scheduler.queue.waiter import Waiter
from coordinator.scheduler.selection import Selector
from coordinator.scheduler.slices.slicer import Slicer

Decision = tuple[Hashable, Placement | Refusal | Slice]

MAX_TEAMS = 256
OTHER_TEAMS = "(others)"
"""While `MAX_TEAMS` teams wait for a model, any more share one line under this name."""


class Dispatcher:
    """Holds the requests whose rank is busy, and decides what each rank is sent next."""

    def __init__(self, selector: Selector, order: Order) -> None:
        self.queue = Queue(order)
        self.slicer = Slicer(selector)
        self.overload = OverloadGuard(self.queue)
        self.recent_teams = RecentTeams()
        self._selector = selector
        self._timers = Timers()
        self._deadlines = Deadlines(self.queue.waiters)
        self._decoders_freed: set[str] = set()
        self._outdated: dict[Hashable, None] = {}
        self._answers: dict[Hashable, Placement | Refusal] = {}
        self._slices: list[tuple[Hashable, Slice]] = []

    def with_bounded_team(self, request: PlacementRequest) -> PlacementRequest:
        if len(self.queue.waiters) >= MAX_TEAMS:
            teams = self.queue.of_model(request.model).teams
            if len(teams) >= MAX_TEAMS and request.team not in teams:
                return replace(request, team=OTHER_TEAMS, share=1.0)
        return request

    def arrive(self, key: Hashable, choice: ScoredChoice) -> Placement | Refusal | None:
        request, now = choice.hits.request, choice.context.now
        team = self.queue.of_model(request.model).teams.get(request.team) if self.queue.waiters else None
        self.recent_teams.saw(request, team is None or len(team.members) < choice.hits.sharing_ranks, now)
        ageing_since = self.overload.first_tried(request, now)
        waits = self._must_wait(choice)
        if not waits and (not request.sliceable or self.slicer.next_end(key, choice) is None):
            self._selector.count_contention(choice, queued=False)
            placement = self.commit(key, choice, 0.0)
            if self.queue.waiters:
                self._note_work(choice, choice.own_seconds(), was_deferred=False)
            return placement
        waiter = Waiter(key, request, now, ageing_since, now, choice.state, choice)
        self.queue.join(waiter)
        self._update(waiter, choice)
        if not waits:
            self._advance(waiter, choice)
            return None
        self._hold(waiter, choice)
        self._check_bounds(waiter, now)
        return self._answers.pop(key, None)

    def commit(self, key: Hashable, choice: ScoredChoice, queued_seconds: float) -> Placement:
        placement = self._selector.commit(key, choice, queued_seconds)
        self.count_running(key, choice.context.now)
        return placement

    def count_running(self, key: Hashable, now: float) -> None:
        """Has the request that was just reserved take up room on its rank, at its team's cost."""
        reservation = self._selector.ledger.reservations[key]
        state = self._selector.reservations.admit(reservation, now)
        self.queue.shares.start_running(key, reservation.request, state.admission.limit, now)

    def room_made(self, state: RankState, now: float) -> None:
        """Call it when a rank that was full may no longer be."""
        self.wake(state, now)
        if self.queue.waiters and state.instance is not None and state.instance.role == "decode":
            self._decoders_freed.add(state.instance.model)

    def cancel(self, key: Hashable, outcome: Outcome, now: float) -> None:
        """Drops whatever is left of the request here: its place, an answer not yet collected, and its slices."""
        self._answers.pop(key, None)
        self.queue.shares.stop_running(key, now)
        if waiter := self.queue.waiters.get(key):
            self.queue.remove(waiter)
            self.wake(waiter.home, now)
        if key in self.slicer.prefills:
            self._slices = [each for each in self._slices if each[0] != key]
            for reservation in self.slicer.release(key, outcome, now):
                self.wake(reservation.state, now)

    def slice_done(self, key: Hashable, piece: Slice, outcome: Outcome, now: float) -> None:
        if reservation := self.slicer.done(key, piece, outcome, now):
            self.wake(reservation.state, now)
            if waiter := self.queue.waiters.get(key):
                prefill = self.slicer.prefills[key]
                if not prefill.open:
                    waiter.not_before = -math.inf
                    self.wake(waiter.home, now)
                if prefill.stopped:
                    self._outdated[key] = None

    def poll(self, now: float) -> list[Decision]:
        queue = self.queue
        if not queue.waiters and not self._answers:
            return []
        if not self._selector.policy.queues:
            for waiter in queue.unlist_all():
                self.match_again(waiter, now)
        self._refresh_outdated(now)
        while self._decoders_freed:
            self._feed_prefill_ranks(self._decoders_freed.pop(), now)
        for rank in self._timers.take_due(now):
            if state := self._selector.ledger.ranks.get(rank):
                self._feed(state, now)
        while queue.waiters and self._first_deadline() <= now:
            self._refuse(queue.oldest(), "queue_timeout", now)
        while overdue := self._deadlines.take_due(now):
            self._refuse(overdue, "wait_too_long", now)
        if not queue.waiters:
            self._timers.clear()
        decisions: list[Decision] = [*self._slices, *self._answers.items()]
        self._slices, self._answers = [], {}
        return decisions

    def next_poll(self) -> float | None:
        if not self.queue.waiters:
            return None
        return min(self._first_deadline(), self._deadlines.earliest(), self._timers.earliest())

    def wake(self, state: RankState, when: float) -> None:
        if self.queue.waiters:
            self._timers.set(state.rank, when)

    def match_again(self, waiter: Waiter, now: float, ready: RankState | None = None) -> None:
        """Chooses a waiter's rank afresh, since caches have changed. `ready` is a rank that has asked for it."""
        self.queue.unlist(waiter)
        if waiter.begun:
            self.slicer.unplan(waiter.key)
        if (hits := self._selector.look_up(waiter.request)) is None:
            self._answer(waiter, Refusal("no_instance"), now)
            return
        if waiter.begun:
            self.slicer.correct(waiter.key, hits, now)
        choice = self._selector.choose(hits, now)
        if ready and ready.rank in hits.eligible.slots and hits.planned[ready.slot] >= hits.planned[choice.state.slot]:
            choice.state = ready
        was_deferred = waiter.deferred
        self._update(waiter, choice)
        its_turn = choice.state is ready and waiter.deferred <= was_deferred
        blocked = (waiter.not_before > now and self._selector.may_hold(choice)) or self._lacks_room(
            choice, choice.state
        )
        if blocked or (not its_turn and self._must_wait(choice)):
            self._hold(waiter, choice)
        else:
            self._advance(waiter, choice)

    def _check_bounds(self, waiter: Waiter, now: float) -> None:
        """Refuses a new waiter that would wait too long, or whichever a full queue can best do without."""
        settings, own_limit = self._selector.settings, waiter.request.max_wait_seconds
        predicted = self.overload.predicted_wait(waiter)
        if own_limit is not None and max(predicted, waiter.home.idle_at - now) > own_limit:
            self._refuse(waiter, "wait_too_long", now)
        elif predicted > settings.max_queue_seconds:
            self._refuse(waiter, "queue_timeout", now)
        else:
            if own_limit is not None:
                self._deadlines.add(waiter, now + own_limit)
            if len(self.queue.waiters) - self.queue.begun > settings.max_queue_length:
                self._refuse(turns.to_refuse(self.queue, waiter), "queue_full", now)

    def _must_wait(self, choice: ScoredChoice) -> bool:
        """Whether the chosen rank has enough to do."""
        state, now = choice.state, choice.context.now
        if self._lacks_room(choice, state):
            return True
        line = self.queue.of_rank(state.rank)
        if not (line or state.prefilling) or not self._selector.may_hold(choice):
            return False
        seconds = choice.own_seconds()
        if line or ready_at(state, seconds, 0) <= now:
            return bool(line)
        return not all_short(state, seconds, self.recent_teams.has_other(choice.hits.request, now))

    def _lacks_room(self, choice: ScoredChoice, state: RankState) -> bool:
        """Whether the request, if it went to this rank, would only wait inside an engine for a reply to end."""
        return bool(state.table.full_ranks) and self._selector.is_full_for(choice.hits, state)

    def _ready_at(self, state: RankState, waiter: Waiter, now: float) -> float:
        if self._lacks_room(waiter.choice, state):
            return math.inf
        if not self._selector.may_hold(waiter.choice):
            return -math.inf
        # A light team's next request would wait for all of a batch that had grown with another team's backlog.
        small_batch = self.recent_teams.has_other(waiter.request, now, light_only=True)
        return ready_at(state, waiter.seconds, 0 if small_batch else len(self.queue.of_rank(state.rank)))

    def _update(self, waiter: Waiter, choice: ScoredChoice) -> None:
        """Gives a waiter that is not listed the results of a match."""
        state, hits, now = choice.state, choice.hits, choice.context.now
        waiter.home, waiter.choice, waiter.seconds = state, choice, choice.own_seconds()
        shared = min(max(hits.cached.item(state.slot), self.queue.shared_tokens(waiter, 1)), hits.tokens)
        waiter.added_tokens = int(hits.tokens - shared)
        waiter.added_seconds = state.prefill_seconds(hits.tokens, shared) - state.overhead_seconds
        waiter.recompute_weight = self._selector.policy.recompute_weight(choice.context)
        waiter.recheck_at = math.nextafter(now + max(now - waiter.progressed, waiter.seconds), math.inf)
        waiter.deferred = self.overload.defers(waiter)
        waiter.was_deferred |= waiter.deferred

    def _hold(self, waiter: Waiter, choice: ScoredChoice) -> None:
        self.queue.add(waiter)
        if waiter.begun:
            self.slicer.plan(waiter.key, choice)
        self.wake(waiter.home, choice.context.now)

    def _advance(self, waiter: Waiter, choice: ScoredChoice) -> None:
        """Sends the chosen rank a waiter's next slice, or the request itself."""
        key, now, seconds = waiter.key, choice.context.now, waiter.seconds
        self.overload.admit(waiter, now)
        if not waiter.begun:
            self._selector.count_contention(choice, queued=now > waiter.arrived)
        elif waiter.not_before > -math.inf:
            # Its last slice is overdue, so the next would fare no better.
            self.slicer.give_up(key)
        end = self.slicer.next_end(key, choice) if waiter.request.sliceable else None
        if end is None:
            placement = self.commit(key, choice, now - waiter.arrived)
            self._answer(waiter, self.slicer.placed(key, placement) if waiter.begun else placement, now)
            self._note_work(choice, seconds, waiter.was_deferred)
            return
        piece, waiter.not_before = self.slicer.send(key, choice, end)
        self._slices.append((key, piece))
        self._note_work(choice, seconds - choice.state.prefill_seconds(choice.hits.tokens, end), waiter.was_deferred)
        waiter.begun = True
        self.queue.renew(waiter, now)
        choice.hits.raise_to(choice.state.slot, end)
        self._update(waiter, choice)
        self._hold(waiter, choice)

    def _note_work(self, choice: ScoredChoice, seconds: float, was_deferred: bool) -> None:
        """Charges a prefill that has been sent to its team, and finds the waiters whose position it changes."""
        hits, state = choice.hits, choice.state
        self.queue.shares.charge_prefill(hits.request, chargeable_seconds(seconds, state), choice.context.now)
        for waiter in self.queue.helped_by(hits.request, int(hits.cached.item(state.slot)), state):
            self._outdated[waiter.key] = None
        memory_seconds = hits.sharing_ranks * self._selector.settings.max_queue_seconds / 4
        if waiter_due := self.overload.count_work(hits.request, seconds, was_deferred, memory_seconds):
            self.queue.unlist(waiter_due)
            self.overload.admit(waiter_due, choice.context.now)
            self.queue.add(waiter_due)

    def _refresh_outdated(self, now: float) -> None:
        """A waiter that was long and cold when it came may now be a short hit, and should not wait like a long one."""
        while self._outdated:
            if waiter := self.queue.waiters.get(self._outdated.popitem()[0]):
                self.wake(waiter.home, now)
                self.match_again(waiter, now)

    def _feed(self, state: RankState, now: float) -> None:
        """Gives the rank the most urgent requests that suit it, whichever rank they were waiting for."""
        if state.instance is None or state.slot == DETACHED:
            return
        tried: set[Hashable] = set()
        while waiter := turns.next_for(self.queue, state, state.instance.model, tried, now):
            when, recheck_at = self._ready_at(state, waiter, now), self._recheck_at(state, waiter, now)
            if min(when, recheck_at) > now:
                self.wake(state, min(when, recheck_at))
                break
            tried.add(waiter.key)
            home = waiter.home
            matched_lately = now - waiter.choice.context.now < BATCH_OVERHEADS * state.overhead_seconds
            if home is state and when <= now and matched_lately and not waiter.begun:
                self.queue.unlist(waiter)
                waiter.choice.context.now = now
                self._advance(waiter, waiter.choice)
            else:
                self.match_again(waiter, now, ready=state if when <= now else None)
            if home is not state:
                self.wake(home, now)
            self._refresh_outdated(now)
        else:
            if (when := ready_at(state, math.inf, 0)) > now:
                self.wake(state, when)
        for entry in self.queue.of_rank(state.rank)[:LOOK_AHEAD]:
            if entry.waiter.not_before > now:
                self.wake(state, entry.waiter.not_before)

    def _recheck_at(self, state: RankState, waiter: Waiter, now: float) -> float:
        """When a rank's next waiter chooses again, if the rank is still late or full by then."""
        if waiter.home is not state:
            return math.inf
        if state.admission.room > 0:
            return max(state.late_after, waiter.recheck_at)
        state.publish_room(now)
        return max(waiter.recheck_at, waiter.choice.context.now + state.admission.turnover_seconds)

    def _feed_prefill_ranks(self, model: str, now: float) -> None:
        """Room on a decode rank is open to all of them, so the rank of the waiter whose turn it is goes first."""
        for team in turns.teams_in_order(self.queue, model, now)[:1]:
            self._feed(team.entries[0].waiter.home, now)
        for rank in self.queue.by_rank:
            self._timers.set(rank, now)

    def _first_deadline(self) -> float:
        return self.queue.oldest().progressed + self._selector.settings.max_queue_seconds

    def _refuse(
        self, waiter: Waiter, cause: Literal["queue_full", "queue_timeout", "wait_too_long"], now: float
    ) -> None:
        limit_seconds = min(self._selector.settings.max_queue_seconds, waiter.request.max_wait_seconds or math.inf)
        retry_after_seconds = self.overload.refuse(waiter, limit_seconds, now)
        self._answer(waiter, Refusal(cause, retry_after_seconds), now)
        self.wake(waiter.home, now)

    def _answer(self, waiter: Waiter, answer: Placement | Refusal, now: float) -> None:
        if isinstance(answer, Refusal):
            self.cancel(waiter.key, Outcome(succeeded=False), now)
        self.queue.remove(waiter)
        self._answers[waiter.key] = answer
