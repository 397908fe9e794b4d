"""The sorted lines in which waiters stand: one for each team of each model."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.core.fleet import RankId
from coordinator.scheduler.queue.order import SortKey
from coordinator.scheduler.queue.waiter import Waiter


class Entry(NamedTuple):
    """A waiter's position in a sorted line."""

    sort_key: SortKey
    serial: int
    waiter: Waiter


class RankLines(dict[RankId, list[Entry]]):
    """Waiters in order, by their home rank. No line is empty."""

    def insert(self, entry: Entry) -> None:
        insort(self.setdefault(entry.waiter.home.rank, []), entry)

    def remove(self, entry: Entry) -> None:
        line = self[entry.waiter.home.rank]
        del line[bisect_left(line, entry)]
        if not line:
            del self[entry.waiter.home.rank]


class Work(NamedTuple):
    """An amount of queued work."""

    seconds: float
    requests: float


@dataclass(slots=True, eq=False)
class TeamLine:
    """One team's waiters for one model, in order, with totals."""

    share: float = 1.0
    members: set[Waiter] = field(default_factory=set)
    """Those in `entries`, and those that are out of it while they are matched again."""
    entries: list[Entry] = field(default_factory=list)
    by_rank: RankLines = field(default_factory=RankLines)
    seconds: float = 0.0
    deferred: int = 0
    owed_seconds: float = 0.0
    """Prefill time that its deferred requests have been promised and not yet given."""
    deferred_share: float = 1.0
    """The share of its recent prefill time that went to requests that had been deferred."""
    position: tuple[int, float, int] = (0, 0.0, 0)
    """Among the teams, as of `positioned`."""
    positioned: float = -math.inf

    def work_before(self, position: int) -> Work:
        if 2 * position < len(self.entries):
            return Work(sum(entry.waiter.added_seconds for entry in self.entries[:position]), position)
        return Work(self.seconds - sum(entry.waiter.added_seconds for entry in self.entries[position:]), position)

    def start_of(self, priority: int) -> int:
        """The position of its first waiter of this priority or a less urgent one."""
        return bisect_left(self.entries, priority, key=lambda entry: entry.waiter.request.priority)


@dataclass(slots=True)
class ModelLine:
    """One model's waiters, by team, with totals."""

    teams: dict[str, TeamLine] = field(default_factory=dict)
    length: int = 0
    deferred: int = 0
    deferred_tokens: int = 0

    def insert(self, entry: Entry) -> None:
        team = self._count(entry.waiter, 1)
        insort(team.entries, entry)
        team.by_rank.insert(entry)

    def remove(self, entry: Entry) -> None:
        team = self._count(entry.waiter, -1)
        del team.entries[bisect_left(team.entries, entry)]
        team.by_rank.remove(entry)
        if not team.entries:
            team.seconds = 0.0

    def _count(self, waiter: Waiter, sign: int) -> TeamLine:
        team = self.teams[waiter.request.team]
        team.positioned = -math.inf
        team.seconds += sign * waiter.added_seconds
        team.deferred += sign * waiter.deferred
        self.length += sign
        self.deferred += sign * waiter.deferred
        self.deferred_tokens += sign * waiter.deferred * waiter.added_tokens
        return team
