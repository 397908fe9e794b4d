"""Keeps the caches useful when more conversations are active than they can hold.

Served in turn, each conversation would be evicted just before it returns, and every request would be cold. So while a
model's queue is long, requests with little in the cache are deferred, and enter as the warm ones leave time for them.
Each team's deferred requests wait behind its own warm ones; `shares.py` says how they stand to those of other teams.
"""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.queue.forecast import seconds_until_room, work_ahead
from coordinator.scheduler.queue.queue import Queue
from coordinator.scheduler.queue.waiter import Waiter

WAITERS_A_RANK = 3
SPARE_WAITERS = 8
"""A model is overloaded from `WAITERS_A_RANK * ranks + SPARE_WAITERS` waiters until none is deferred."""
QUICK_OVERHEADS = 8.0
"""A prefill no longer than this many fixed times is never deferred."""
WARM_RATIO = 1.0
"""A request is warm if it has this many cached tokens of its own for each new one."""
COMMON_WAITERS = 4
"""A prefix that so many other waiters have is a system prompt or the like. It is not at risk and makes nobody warm."""
DEFERRED_SHARE = 0.1
"""The share of a team's prefill time that its deferred requests get however many warm ones it has."""
MAX_REFUSED = 16_384
MIN_RETRY_CAP_SECONDS = 60.0


class RefusedPrompt(NamedTuple):
    """What is kept of a refused request, so that its retry does not start at the back."""

    ageing_since: float
    seconds: float
    tokens: int
    expires_at: float


@dataclass(slots=True)
class ModelOverload:
    """One model's account of refused work."""

    refused: OrderedDict[int, RefusedPrompt] = field(default_factory=OrderedDict)
    refused_seconds: float = 0.0
    refused_tokens: int = 0

    def forget(self, fingerprint: int) -> RefusedPrompt | None:
        if prompt := self.refused.pop(fingerprint, None):
            self.refused_seconds = self.refused_seconds - prompt.seconds if self.refused else 0.0
            self.refused_tokens -= prompt.tokens
        return prompt

    def expire(self, now: float) -> None:
        while self.refused:
            fingerprint, prompt = next(iter(self.refused.items()))
            if prompt.expires_at > now and len(self.refused) <= MAX_REFUSED:
                return
            self.forget(fingerprint)


class OverloadGuard:
    """Decides who is deferred, who is let in all the same, and who is refused early."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._models: dict[str, ModelOverload] = {}

    def keep_models(self, models: Container[str]) -> None:
        self._models = {name: model for name, model in self._models.items() if name in models}

    def first_tried(self, request: PlacementRequest, now: float) -> float:
        """When this prompt first came, if it has been refused lately; otherwise now."""
        model = self._models.get(request.model)
        if model is None or not model.refused:
            return now
        model.expire(now)
        prompt = model.forget(_fingerprint(request))
        return prompt.ageing_since if prompt else now

    def defers(self, waiter: Waiter) -> bool:
        """Whether a waiter that has just been matched, and is not listed, must wait behind the warm ones."""
        if waiter.admitted:
            return False
        hits, line = waiter.hits, self._queue.of_model(waiter.request.model)
        crowded = line.length >= WAITERS_A_RANK * hits.sharing_ranks + SPARE_WAITERS
        if not (waiter.deferred or line.deferred or crowded):
            waiter.admitted = True
            return False
        if waiter.seconds <= QUICK_OVERHEADS * waiter.home.overhead_seconds or self._is_of_light_team(waiter):
            return False
        cached = float(hits.weighted(1.0, 1.0, 1.0).max())
        return cached - self._queue.shared_tokens(waiter, COMMON_WAITERS) < WARM_RATIO * (hits.tokens - cached)

    def count_work(
        self, request: PlacementRequest, seconds: float, was_deferred: bool, memory_seconds: float
    ) -> Waiter | None:
        """Notes a prefill that was sent. Returns a deferred waiter that has earned its turn, if there is one."""
        if (line := self._queue.of_model(request.model).teams.get(request.team)) is None:
            return None
        if not line.deferred:
            line.owed_seconds, line.deferred_share = 0.0, 1.0
            return None
        line.deferred_share += (was_deferred - line.deferred_share) * min(seconds / memory_seconds, 1.0)
        line.owed_seconds += DEFERRED_SHARE * seconds
        first = next(entry.waiter for entry in line.entries if entry.waiter.deferred)
        return first if line.owed_seconds >= first.seconds else None

    def admit(self, waiter: Waiter, now: float) -> None:
        """Ends a waiter's deferral for good. It must not be listed."""
        if waiter.deferred:
            line = self._queue.line_of(waiter)
            line.owed_seconds = max(line.owed_seconds - waiter.seconds, 0.0)
            # With the credit for its long wait it would go before every warm request.
            waiter.ageing_since = now
        waiter.deferred, waiter.admitted = False, True

    def predicted_wait(self, waiter: Waiter) -> float:
        """For the work ahead of a waiter that has just been added: its prefill, or room for its replies."""
        ahead_seconds, requests = work_ahead(self._queue, waiter)
        if waiter.deferred and waiter.ageing_since == waiter.arrived:
            # Those who were refused before will come back and go first, though some never do.
            ahead_seconds += min(self._model(waiter.request.model).refused_seconds, ahead_seconds)
        return max(ahead_seconds / self._rate(waiter), seconds_until_room(waiter, requests))

    def refuse(self, waiter: Waiter, limit_seconds: float, now: float) -> float:
        """Remembers a listed waiter's place, and returns the seconds after which a retry should be served in time."""
        model, cap_seconds = self._model(waiter.request.model), max(limit_seconds, MIN_RETRY_CAP_SECONDS)
        ahead_seconds, requests = work_ahead(self._queue, waiter)
        if waiter.deferred and waiter.ageing_since == waiter.arrived:
            ahead_seconds += model.refused_seconds
        wait_seconds = max(waiter.home.busy_until - now, 0.0) + ahead_seconds / self._rate(waiter)
        wait_seconds = max(wait_seconds, seconds_until_room(waiter, requests))
        if waiter.hashes:
            model.forget(fingerprint := _fingerprint(waiter.request))
            prompt = RefusedPrompt(
                waiter.ageing_since, waiter.added_seconds, waiter.added_tokens, now + 2 * cap_seconds
            )
            model.refused[fingerprint] = prompt
            model.refused_seconds += prompt.seconds
            model.refused_tokens += prompt.tokens
            model.expire(now)
        if wait_seconds > limit_seconds / 2:
            # Part of a long wait is better spent in the queue, in case the estimate is too high.
            wait_seconds = max(wait_seconds - limit_seconds / 2, limit_seconds / 10)
        return min(max(wait_seconds, 1.0), cap_seconds)

    def waiting(self, name: str, now: float) -> tuple[int, int]:
        """How many requests are deferred, and the uncached tokens of those and of the refused."""
        line, model = self._queue.of_model(name), self._model(name)
        model.expire(now)
        return line.deferred, line.deferred_tokens + model.refused_tokens

    def _is_of_light_team(self, waiter: Waiter) -> bool:
        """Whether the overload is other teams' doing: its own has few waiters, and far fewer than its share of all."""
        line, own = self._queue.of_model(waiter.request.model), self._queue.line_of(waiter)
        if len(line.teams) == 1 or len(own.members) > waiter.hits.sharing_ranks:
            return False
        return 2 * len(own.members) * sum(team.share for team in line.teams.values()) <= line.length * own.share

    def _rate(self, waiter: Waiter) -> float:
        """The seconds of prefill that the work ahead of the waiter gets each second."""
        share = max(self._queue.line_of(waiter).deferred_share, DEFERRED_SHARE) if waiter.deferred else 1.0
        return share * waiter.hits.sharing_ranks

    def _model(self, name: str) -> ModelOverload:
        return self._models.get(name) or self._models.setdefault(name, ModelOverload())


def _fingerprint(request: PlacementRequest) -> int:
    return hash((request.prefix_hashes, request.prompt_tokens, request.adapter, request.salt))
