"""Whose turn it is: which waiter a rank takes next, and which one a full queue refuses."""

import math
from collections.abc import Container, Hashable, Iterable
from operator import attrgetter

from coordinator.scheduler.load.rank_state import RankState
from coordinator.scheduler.queue.lines import Entry, TeamLine
from coordinator.scheduler.queue.queue import LOOK_AHEAD, Queue
from coordinator.scheduler.queue.waiter import Waiter

DELAY_WEIGHT = 0.75
"""The share of a prefill that each waiter behind it is taken to lose. Some of them will move to another rank."""
LEAST_LOOK_AHEAD = 2
FEW_TEAMS = 16
POSITION_LIFE_SECONDS = 1.0
"""Among more than a few teams, the position of one whose line has not changed is reused for this long."""


def next_for(queue: Queue, state: RankState, model: str, passed_over: Container[Hashable], now: float) -> Waiter | None:
    """The waiter that this rank should take: each team offers one, and that of the team furthest behind goes."""
    teams = queue.of_model(model).teams
    search = _Search(queue, state, passed_over, now)
    if len(teams) == 1:
        return search.offer(next(iter(teams.values())), LOOK_AHEAD)
    best: tuple[tuple[int, float], Waiter] | None = None
    look_ahead = LOOK_AHEAD
    for team in teams_in_order(queue, model, now):
        if best and best[0] <= team.position[:2]:
            break
        if waiter := search.offer(team, look_ahead):
            position = _position(queue, waiter, now)
            if best is None or position < best[0]:
                best = position, waiter
        look_ahead = max(look_ahead - min(len(team.entries), look_ahead // 2), LEAST_LOOK_AHEAD)
    return best[1] if best else None


def teams_in_order(queue: Queue, model: str, now: float) -> list[TeamLine]:
    """By the position of each one's first waiter. Among equals, the team with the shorter line comes first."""
    teams = [team for team in queue.of_model(model).teams.values() if team.entries]
    stale = now - POSITION_LIFE_SECONDS if len(teams) > FEW_TEAMS else math.inf
    for team in teams:
        if team.positioned < stale:
            team.position, team.positioned = (*_position(queue, team.entries[0].waiter, now), len(team.entries)), now
    return sorted(teams, key=attrgetter("position"))


def to_refuse(queue: Queue, newcomer: Waiter) -> Waiter:
    """At the least urgent priority, the last waiter of the team that holds the most places for its share.

    A newcomer displaces one of its own team only if it is more urgent, or is warm where that one is deferred.
    """
    lasts = [(last, team) for team in queue.team_lines() if (last := _last_not_begun(reversed(team.entries)))]
    priority = max(last.waiter.request.priority for last, _ in lasts)
    places: dict[str, float] = {}
    for last, team in lasts:
        if (request := last.waiter.request).priority == priority:
            held = len(team.entries) - team.start_of(priority)
            places[request.team] = places.get(request.team, 0.0) + held / team.share
    name = max(places, key=lambda each: (places[each], each == newcomer.request.team))
    waiter = max(last for last, _ in lasts if last.waiter.request.team == name).waiter
    less_urgent = (waiter.request.priority, waiter.deferred) > (newcomer.request.priority, newcomer.deferred)
    return waiter if name != newcomer.request.team or less_urgent else newcomer


class _Search:
    """One rank's look through the lines."""

    def __init__(self, queue: Queue, state: RankState, passed_over: Container[Hashable], now: float) -> None:
        self._queue = queue
        self._state = state
        self._passed_over = passed_over
        self._now = now
        self._ahead: dict[RankState, tuple[int, float]] = {}
        """For each other rank, the number and the prefill of the waiters for it that have been seen so far."""

    def offer(self, team: TeamLine, look_ahead: int) -> Waiter | None:
        """The team's most urgent waiter that is this rank's own, or that gains more by moving here than others lose."""
        for _, _, waiter in team.entries[:look_ahead]:
            if waiter.not_before <= self._now and (waiter.home is self._state or self._gains_by_moving(waiter)):
                return waiter
        own = team.by_rank.get(self._state.rank, ())
        return next((entry.waiter for entry in own if entry.waiter.not_before <= self._now), None)

    def _gains_by_moving(self, waiter: Waiter) -> bool:
        queue, state, home, now = self._queue, self._state, waiter.home, self._now
        position, ahead_seconds = self._ahead.get(home, (0, 0.0))
        self._ahead[home] = position + 1, ahead_seconds + waiter.seconds
        if waiter.key in self._passed_over or state.rank not in waiter.hits.eligible.slots:
            return False
        saved = max(home.busy_until - now, now - home.late_after, 0.0) + ahead_seconds
        if waiter.deferred:
            saved += waiter.seconds
        elif not queue.of_model(waiter.request.model).deferred:
            behind = len(queue.of_rank(home.rank)) - position - 1 - len(queue.of_rank(state.rank))
            saved += DELAY_WEIGHT * waiter.seconds * behind
        if home.admission.room <= 0:
            saved = max(saved, (position + 1 - home.admission.room) * home.admission.turnover_seconds)
        slower = waiter.seconds * (state.sampler.slowdown.factor / home.sampler.slowdown.factor - 1)
        recomputed = (waiter.hits.planned.item(home.slot) - waiter.hits.planned.item(state.slot)) * state.speed.b
        return saved > slower + waiter.recompute_weight * recomputed


def _position(queue: Queue, waiter: Waiter, now: float) -> tuple[int, float]:
    return queue.shares.position(waiter.request, now, waiter.seconds if waiter.deferred else 0.0)


def _last_not_begun(backwards: Iterable[Entry]) -> Entry | None:
    return next((entry for entry in backwards if not entry.waiter.begun), None)
