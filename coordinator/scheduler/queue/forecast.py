"""How much goes before a waiter, and how long the ranks take to have room for it."""

from coordinator.scheduler.filters import EligibleRanks, pairing
from coordinator.scheduler.load.table import LoadTable
from coordinator.scheduler.queue.lines import Work
from coordinator.scheduler.queue.queue import Queue
from coordinator.scheduler.queue.waiter import Waiter


def work_ahead(queue: Queue, waiter: Waiter) -> Work:
    """That of its own team, all that is more urgent, and what the other teams' shares give them meanwhile."""
    own, priority = queue.line_of(waiter), waiter.request.priority
    seconds, requests = before = own.work_before(queue.position_of(waiter))
    teams = queue.of_model(waiter.request.model).teams
    if len(teams) == 1:
        return before
    more_urgent = own.work_before(own.start_of(priority))
    own_seconds = before.seconds - more_urgent.seconds + waiter.deferred * waiter.added_seconds
    own_requests = before.requests - more_urgent.requests + waiter.deferred
    for team in teams.values():
        if team is not own:
            sure, at_most = team.work_before(team.start_of(priority)), team.work_before(team.start_of(priority + 1))
            seconds += min(sure.seconds + own_seconds * team.share / own.share, at_most.seconds)
            requests += min(sure.requests + own_requests * team.share / own.share, at_most.requests)
    return Work(seconds, requests)


def seconds_until_room(waiter: Waiter, requests_ahead: float) -> float:
    """Until enough replies have ended on the ranks that could generate its own."""
    table, ranks = waiter.home.table, waiter.hits.eligible
    if not table.full_ranks:
        return 0.0
    if ranks.decoders and waiter.home.instance is not None:
        ranks = ranks.decoders[pairing(waiter.home.instance)]
    return _seconds_until_room(table, ranks, requests_ahead + 1)


def _seconds_until_room(table: LoadTable, ranks: EligibleRanks, requests: float) -> float:
    members = ranks.exclusion_cost == 0
    lacking = requests - float(table.room[members].sum())
    return lacking / float((1 / table.turnover_seconds[members]).sum()) if lacking > 0 else 0.0
