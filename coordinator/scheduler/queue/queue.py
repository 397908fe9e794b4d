"""Requests held back so that short prompts need not wait behind long ones inside an engine."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import count

from coordinator.core.fleet import RankId
from coordinator.core.placement import PlacementRequest, TeamQueue
from coordinator.scheduler.load.pending_blocks import shared_blocks
from coordinator.scheduler.load.rank_state import RankState
from coordinator.scheduler.queue.lines import Entry, ModelLine, RankLines, TeamLine
from coordinator.scheduler.queue.order import Order
from coordinator.scheduler.queue.shares import Shares
from coordinator.scheduler.queue.waiter import Waiter

LOOK_AHEAD = 32
"""How many of a team's most urgent waiters a rank considers besides its own."""


class Queue:
    """Keeps every waiter sorted in its team's line and in its home rank's. A listed waiter must not be changed."""

    def __init__(self, order: Order) -> None:
        self.waiters: OrderedDict[Hashable, Waiter] = OrderedDict()
        """In order of `progressed`."""
        self.begun = 0
        self.shares = Shares()
        self.by_rank = RankLines()
        self._order = order
        self._entries: dict[Waiter, Entry] = {}
        self._by_model: dict[str, ModelLine] = {}
        self._by_prompt: list[tuple[bytes, int, Waiter]] = []
        self._serial = count()

    def of_rank(self, rank: RankId) -> list[Entry]:
        return self.by_rank.get(rank, [])

    def of_model(self, model: str) -> ModelLine:
        return self._by_model.get(model) or ModelLine()

    def line_of(self, waiter: Waiter) -> TeamLine:
        return self._by_model[waiter.request.model].teams[waiter.request.team]

    def team_lines(self) -> Iterator[TeamLine]:
        return (team for line in self._by_model.values() for team in line.teams.values())

    def position_of(self, waiter: Waiter) -> int:
        """In its team's line."""
        return bisect_left(self.line_of(waiter).entries, self._entries[waiter])

    def oldest(self) -> Waiter:
        return next(iter(self.waiters.values()))

    def by_team(self, now: float) -> list[TeamQueue]:
        arrivals: dict[tuple[str, int, str], float] = {}
        for waiter in self.waiters.values():
            name = waiter.request.model, waiter.request.priority, waiter.request.team
            arrivals[name] = min(arrivals.get(name, now), waiter.arrived)
        return [
            TeamQueue(
                model,
                team,
                priority,
                one.share,
                one.queued,
                one.running,
                now - arrivals.get((model, priority, team), now),
            )
            for (model, priority), pool in sorted(self.shares.pools.items())
            for team, one in sorted(pool.accounts.items())
            if one.queued or one.running
        ]

    def shared_tokens(self, waiter: Waiter, others: int) -> int:
        """How much of the prompt's start at least so many other waiters have too. The waiter must not be listed."""
        if not (hashes := waiter.hashes):
            return 0
        prompts = self._by_prompt
        middle = bisect_left(prompts, (hashes,))
        neighbours = [prompts[at][0] for at in (middle - others, middle + others - 1) if 0 <= at < len(prompts)]
        blocks = max((shared_blocks(hashes, other) for other in neighbours), default=0)
        return waiter.request.prefix_tokens(blocks)

    def helped_by(self, request: PlacementRequest, cached_tokens: int, state: RankState) -> Iterator[Waiter]:
        """The waiters that will find more on this rank than they think, now that it computes this prompt."""
        if not (hashes := request.prefix_hashes):
            return
        middle = bisect_left(self._by_prompt, (hashes,))
        for side in (range(middle, len(self._by_prompt)), range(middle - 1, -1, -1)):
            for position in side[:LOOK_AHEAD]:
                other, _, waiter = self._by_prompt[position]
                shared_tokens = request.prefix_tokens(shared_blocks(hashes, other))
                if shared_tokens <= cached_tokens:
                    break
                if state.rank in waiter.hits.eligible.slots and shared_tokens > waiter.hits.cached.item(state.slot):
                    yield waiter

    def join(self, waiter: Waiter) -> None:
        """Counts a new waiter for its team until `remove`. `add` then lists it."""
        request = waiter.request
        line = self._by_model[request.model] = self.of_model(request.model)
        team = line.teams[request.team] = line.teams.get(request.team) or TeamLine()
        team.share = request.share
        team.members.add(waiter)
        self.shares.start_waiting(request, waiter.hits.sharing_ranks, waiter.arrived)

    def add(self, waiter: Waiter) -> None:
        self.waiters[waiter.key] = waiter
        entry = self._entries[waiter] = Entry(self._order(waiter), next(self._serial), waiter)
        self._by_model[waiter.request.model].insert(entry)
        self.by_rank.insert(entry)
        self.begun += waiter.begun
        insort(self._by_prompt, (waiter.hashes, entry.serial, waiter))
        if waiter.deferred:
            waiter.home.table.queued.deferred += 1
        else:
            waiter.home.table.queued.add(waiter, waiter.home.slot, waiter.seconds, waiter.request)

    def unlist(self, waiter: Waiter) -> None:
        """Takes the waiter out of its lines, but keeps its deadline for when it is added again."""
        if (entry := self._entries.pop(waiter, None)) is None:
            return
        home = waiter.home
        self._by_model[waiter.request.model].remove(entry)
        self.by_rank.remove(entry)
        self.begun -= waiter.begun
        del self._by_prompt[bisect_left(self._by_prompt, (waiter.hashes, entry.serial))]
        if waiter.deferred:
            home.table.queued.deferred -= 1
        else:
            home.table.queued.remove(waiter)

    def unlist_all(self) -> list[Waiter]:
        """Returns the waiters with the most urgent first."""
        waiters = [entry.waiter for entry in sorted(entry for team in self.team_lines() for entry in team.entries)]
        for waiter in reversed(waiters):
            self.unlist(waiter)
        return waiters

    def renew(self, waiter: Waiter, now: float) -> None:
        """Starts its `max_queue_seconds` again."""
        waiter.progressed = now
        self.waiters.pop(waiter.key, None)
        self.waiters[waiter.key] = waiter

    def remove(self, waiter: Waiter) -> None:
        self.unlist(waiter)
        self.waiters.pop(waiter.key, None)
        request, line = waiter.request, self.of_model(waiter.request.model)
        if (team := line.teams.get(request.team)) is None or waiter not in team.members:
            return
        team.members.remove(waiter)
        self.shares.stop_waiting(request)
        if not team.members:
            del line.teams[request.team]
        if not line.teams:
            del self._by_model[request.model]
