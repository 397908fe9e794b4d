"""What each team has had of a model's ranks, which decides whose turn it is.

Work is counted in seconds of one rank. A request costs the prefill of its uncached tokens, and for as long as it is
open, the part of its rank's batch that it takes. Work over share is a team's `used`, and the team with the least goes
next. This is start-time fair queueing, as applied to LLM serving by the virtual token counter (Sheng et al., 2024).
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.load.rank_state import RankState

USUAL_BATCH = 256
"""The sequences that a rank is taken to run at once while its limit is not known."""
MAX_LEAD_SECONDS = 30.0
"""A team that waits for a rank of its own while others are served falls behind by no more than this for each rank."""
SLACK_PREFILLS = 4
"""A deferred request goes before other teams' warm ones once its team is behind by its prefill times this and the
number of teams that wait. Many small teams would otherwise evict each other's conversations in turn."""
MAX_IDLE_ACCOUNTS = 256
REPLY_MEMORY = 100
MOST_FIXED_TOKENS = 200


def chargeable_seconds(prefill_seconds: float, state: RankState) -> float:
    """On a busy rank most of the fixed time is spent on others, so it costs no more than a short prompt's tokens."""
    token_seconds = max(prefill_seconds - state.overhead_seconds, 0.0)
    return token_seconds + min(state.overhead_seconds, MOST_FIXED_TOKENS * state.speed.b)


@dataclass(slots=True, eq=False)
class Account:
    """One team's work for one model, at one priority."""

    share: float
    updated: float
    used: float = 0.0
    last_charge: float = 0.0
    """The part of `used` that is for its latest prefill, which may still be running."""
    queued: int = 0
    running: int = 0
    ranks_held: float = 0.0
    """The parts of ranks' batches that its open requests take, added up."""


@dataclass(slots=True, eq=False)
class TeamPool:
    """The teams of one model and priority."""

    accounts: dict[str, Account] = field(default_factory=dict)
    waiting: dict[Account, None] = field(default_factory=dict)
    open_requests: int = 0
    contended_since: float = 0.0
    """When a request last found no other waiting. Work before that deprived nobody, and is forgotten."""
    highest_start: float = 0.0
    top_share: float = 0.0
    ranks: int = 1
    replies: int = 0
    reply_seconds: float = 0.0

    @property
    def max_lead(self) -> float:
        return MAX_LEAD_SECONDS * self.ranks / self.top_share if self.top_share else 0.0

    def settle(self, account: Account, now: float) -> Account:
        """Brings `used` up to date."""
        if account.updated < self.contended_since:
            account.used, account.last_charge, account.updated = 0.0, 0.0, self.contended_since
        account.used += account.ranks_held * max(now - account.updated, 0.0) / account.share
        account.updated = max(now, account.updated)
        if account.queued:
            account.used = max(account.used, self.highest_start - self.max_lead)
        return account


class Shares:
    """The accounts of all teams that have a request queued or running."""

    def __init__(self) -> None:
        self.pools: dict[tuple[str, int], TeamPool] = {}
        self._running: dict[Hashable, tuple[PlacementRequest, float, float]] = {}

    def start_waiting(self, request: PlacementRequest, ranks: int, now: float) -> None:
        """A team that had nothing queued starts level with the one whose turn it is, so idle time earns nothing."""
        pool, account = self._open(request, now)
        if not pool.waiting:
            pool.contended_since, pool.highest_start, pool.top_share, pool.ranks = now, 0.0, 0.0, 1
            account.used, account.last_charge, account.updated = 0.0, 0.0, now
        elif not account.queued:
            level = min(pool.settle(other, now).used - other.last_charge for other in pool.waiting)
            if level > account.used:
                account.used, account.last_charge = level, 0.0
        pool.top_share, pool.ranks = max(pool.top_share, account.share), max(pool.ranks, ranks)
        pool.waiting[account] = None
        account.queued += 1

    def stop_waiting(self, request: PlacementRequest) -> None:
        pool, account = self._find(request)
        account.queued -= 1
        if not account.queued:
            del pool.waiting[account]
        self._close(request, pool, account)

    def start_running(self, key: Hashable, request: PlacementRequest, batch_limit: float, now: float) -> None:
        _, account = self._open(request, now)
        held = min(request.sequences / (batch_limit if batch_limit < math.inf else USUAL_BATCH), 1.0)
        account.running += 1
        account.ranks_held += held
        self._running[key] = request, held, now

    def stop_running(self, key: Hashable, now: float) -> None:
        """Unknown keys are ignored."""
        if (entry := self._running.pop(key, None)) is None:
            return
        request, held, started = entry
        pool, account = self._find(request)
        pool.settle(account, now)
        account.running -= 1
        account.ranks_held = account.ranks_held - held if account.running else 0.0
        pool.replies += 1
        pool.reply_seconds += (now - started - pool.reply_seconds) / min(pool.replies, REPLY_MEMORY)
        self._close(request, pool, account)

    def charge_prefill(self, request: PlacementRequest, seconds: float, now: float) -> None:
        """The request must be queued or running."""
        pool, account = self._find(request)
        pool.highest_start = max(pool.highest_start, pool.settle(account, now).used)
        account.last_charge = seconds / account.share
        account.used += account.last_charge

    def position(self, request: PlacementRequest, now: float, deferred_seconds: float = 0.0) -> tuple[int, float]:
        """Of two teams' queued requests, the one with the lower position goes first.

        It counts what the team's open replies have yet to cost. Otherwise a team that is behind would take every place
        that comes free, and be far ahead by the time that its replies ended.
        """
        pool, account = self._find(request)
        position = pool.settle(account, now).used + account.ranks_held * pool.reply_seconds / account.share
        if deferred_seconds:
            slack_seconds = (SLACK_PREFILLS + len(pool.waiting)) * deferred_seconds
            position += min(slack_seconds / account.share, pool.max_lead / 2)
        return request.priority, position

    def _find(self, request: PlacementRequest) -> tuple[TeamPool, Account]:
        pool = self.pools[request.model, request.priority]
        return pool, pool.accounts[request.team]

    def _open(self, request: PlacementRequest, now: float) -> tuple[TeamPool, Account]:
        name = request.model, request.priority
        pool = self.pools.get(name) or self.pools.setdefault(name, TeamPool(contended_since=now))
        account = pool.accounts.get(request.team) or pool.accounts.setdefault(request.team, Account(request.share, now))
        pool.settle(account, now).share = request.share
        pool.open_requests += 1
        return pool, account

    def _close(self, request: PlacementRequest, pool: TeamPool, account: Account) -> None:
        """While others wait, an idle team's account is kept, or a pause between requests would clear its debt."""
        pool.open_requests -= 1
        if not pool.open_requests:
            del self.pools[request.model, request.priority]
        elif not (account.queued or account.running) and (not pool.waiting or len(pool.accounts) > MAX_IDLE_ACCOUNTS):
            del pool.accounts[request.team]
