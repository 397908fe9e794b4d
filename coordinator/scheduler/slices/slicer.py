"""Decides which waiters are sliced, reserves their slices, and checks that each was reused."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Outcome, Placement, PromptKeys, Slice, SliceStatus
from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.load.pending_blocks import GRACE_SECONDS, PendingPrompt
from coordinator.scheduler.load.rank_state import Reservation
from coordinator.scheduler.load.reservations import keys_for
from coordinator.scheduler.policies.base import ScoredChoice
from coordinator.scheduler.selection import Selector
from coordinator.scheduler.slices.health import MAX_PAUSE_SECONDS, SliceHealth
from coordinator.scheduler.slices.size import MAX_SLICES, slice_end, slice_seconds

PATIENCE = 4.0
"""A request waits for a slice of its own for at most this many times as long as was predicted."""


class ExpectedReuse(NamedTuple):
    """The tokens that the previous slice computed, which the engine should report as cached."""

    start: int
    end: int
    block_size: int
    overlapped: bool
    """Whether that slice was still running when the next piece was sent."""


@dataclass(slots=True)
class SlicedPrefill:
    """One request's slices, from the first until the request is released."""

    before: Placement
    """The placement that it would have had without slices."""
    start: int = 0
    end: int = 0
    """The last slice computes the tokens from `start` to `end` on `before.rank`. Both are 0 once that is in doubt."""
    block_size: int = 0
    count: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0
    last_done: float = -math.inf
    stopped: bool = False
    failed_on: RankId | None = None
    open: dict[Slice, tuple[Reservation, ExpectedReuse | None]] = field(default_factory=dict)
    planned: PendingPrompt | None = None
    last_reuse: ExpectedReuse | None = None
    """What the client's own request should find, once it has been placed."""

    def stop(self) -> None:
        """No more slices, and nothing is assumed of those that were sent."""
        self.stopped, self.start, self.end, self.last_reuse = True, 0, 0, None

    def expected_reuse(self) -> ExpectedReuse | None:
        return ExpectedReuse(self.start, self.end, self.block_size, bool(self.open)) if self.end else None


class Slicer:
    """The slices of all requests, by the requests' keys."""

    def __init__(self, selector: Selector) -> None:
        self.prefills: dict[Hashable, SlicedPrefill] = {}
        self._selector = selector
        self._health: dict[str, SliceHealth] = {}

    def set_fleet(self, instances: Sequence[Instance]) -> None:
        self._health = {each.id: self._health.get(each.id) or SliceHealth() for each in instances}

    def statuses(self, now: float) -> list[SliceStatus]:
        return [health.status(instance, now) for instance, health in self._health.items()]

    def next_end(self, key: Hashable, choice: ScoredChoice) -> int | None:
        """Where the request's next slice on the chosen rank should end, or None if it should be sent whole."""
        state, hits = choice.state, choice.hits
        seconds = slice_seconds(state)
        if choice.own_seconds() < seconds or not self._may_slice(choice):
            return None
        if (keys := keys_for(state, hits.request, self._selector.cache)) is None:
            return None
        first = start = int(hits.cached.item(state.slot))
        if hits.tiered:
            # Loading blocks from a slower tier is quick, so they go with the first slice.
            first = start = int(hits.weighted(1.0, 1.0, 1.0).item(state.slot))
        prefill = self.prefills.get(key)
        if prefill and prefill.before.rank == state.rank:
            first = prefill.before.cached_tokens
        end = slice_end(state, keys, first, start, seconds)
        if (
            prefill
            and end
            and (prefill.stopped or prefill.count >= MAX_SLICES or Slice(state.rank, end) in prefill.open)
        ):
            return None
        return end

    def send(self, key: Hashable, choice: ScoredChoice, end: int) -> tuple[Slice, float]:
        """Reserves a slice. Returns it, and the time before which the request must not go on unless it has ended."""
        selector, state, request, now = self._selector, choice.state, choice.hits.request, choice.context.now
        keys = keys_for(state, request, selector.cache)
        assert keys is not None
        assert state.instance is not None
        prefill = self.prefills.get(key) or self.prefills.setdefault(key, SlicedPrefill(selector.describe(choice, 0.0)))
        if prefill.before.rank != state.rank:
            prefill.before, prefill.end, prefill.computed_tokens = selector.describe(choice, 0.0), 0, 0
        start, piece = int(choice.hits.cached.item(state.slot)), Slice(state.rank, end)
        head = PromptKeys(keys.dialect, keys.block_size, end, keys.hashes[: end // keys.block_size * HASH_BYTES])
        completion = replace(
            request, prompt_tokens=end, keys=(head,), route="completions", streamed=True, max_output_tokens=1
        )
        reservation = selector.reservations.open(
            (key, piece), completion, Placement(state.rank, "load", start), start, now
        )
        reservation.is_slice = True
        prefill.open[piece] = reservation, prefill.expected_reuse()
        prefill.start, prefill.end, prefill.block_size = start, end, keys.block_size
        prefill.count += 1
        prefill.computed_tokens += end - start
        prefill.seconds += state.prefill_seconds(end, start)
        health = self._health[state.instance.id]
        health.sent += 1
        if state.instance.profile.overlaps_slices and now >= health.no_overlap_until:
            return piece, -math.inf
        return piece, now + PATIENCE * max(state.busy_until - now, state.prefill_seconds(end, start))

    def done(self, key: Hashable, piece: Slice, outcome: Outcome, now: float) -> Reservation | None:
        """Closes a slice and returns its reservation. Unknown slices are ignored."""
        prefill = self.prefills.get(key)
        if prefill is None or piece not in prefill.open:
            return None
        reservation, reuse = prefill.open.pop(piece)
        prefill.last_done = now
        if not outcome.succeeded:
            prefill.failed_on = piece.rank
            prefill.stop()
        elif not self._check_reuse(prefill, piece.rank, reuse, outcome, now):
            reservation.timed = False
        # The engine's figure is kept from drift correction, which hears of this prompt once, from the request itself.
        self._close(key, piece, reservation, Outcome(outcome.succeeded), now)
        return reservation

    def correct(self, key: Hashable, hits: CacheHits, now: float) -> None:
        """Counts recent slices as cached, since their events may be late, and notices if older ones were evicted."""
        prefill = self.prefills[key]
        slot = hits.eligible.slots.get(prefill.before.rank)
        if slot is None or hits.cached.item(slot) >= prefill.end:
            return
        if prefill.open or now < prefill.last_done + GRACE_SECONDS:
            hits.raise_to(slot, prefill.end)
        else:
            self._not_reused(prefill, prefill.before.rank, now)

    def plan(self, key: Hashable, choice: ScoredChoice) -> None:
        """Lets other requests see that the rank will soon have this whole prompt."""
        prefill, state, request = self.prefills[key], choice.state, choice.hits.request
        if prefill.before.rank == state.rank and (keys := keys_for(state, request, self._selector.cache)):
            prefill.planned = self._selector.planned.add(state.rank, request, keys)

    def unplan(self, key: Hashable) -> None:
        prefill = self.prefills[key]
        if prefill.planned is not None:
            self._selector.planned.remove(prefill.planned)
            prefill.planned = None

    def give_up(self, key: Hashable) -> None:
        """No more slices for this request."""
        self.prefills[key].stopped = True

    def placed(self, key: Hashable, placement: Placement) -> Placement:
        """Describes the client's own request as it was before its slices."""
        prefill, before = self.prefills[key], self.prefills[key].before
        if placement.rank != before.rank:
            return placement
        prefill.last_reuse = prefill.expected_reuse()
        return replace(
            placement,
            reason=before.reason,
            miss_cause=before.miss_cause,
            miss_detail=before.miss_detail,
            candidates=before.candidates,
            queued_seconds=max(placement.queued_seconds - prefill.seconds, 0.0),
            sliced_tokens=max(min(prefill.computed_tokens, placement.cached_tokens - before.cached_tokens), 0),
        )

    def release(self, key: Hashable, outcome: Outcome, now: float) -> list[Reservation]:
        """Forgets the request, and returns the reservations of the slices that were still open."""
        self.unplan(key)
        prefill = self.prefills.pop(key)
        if outcome.succeeded:
            self._check_reuse(prefill, prefill.before.rank, prefill.last_reuse, outcome, now)
            # If the request failed too, the cause may be its own, such as a wrong key, and must not pause everyone.
            if prefill.failed_on and (health := self._health.get(prefill.failed_on[0])):
                health.strike("failed", now)
        for piece, (reservation, _) in prefill.open.items():
            self._close(key, piece, reservation, Outcome(succeeded=False), now)
        return [reservation for reservation, _ in prefill.open.values()]

    def _may_slice(self, choice: ScoredChoice) -> bool:
        selector, state, instance = self._selector, choice.state, choice.state.instance
        if instance is None or not selector.settings.slice_prefill or not selector.may_hold(choice):
            return False
        hits, conversations = choice.hits, selector.cache.conversations
        if hits.earlier_turn or (conversations and conversations.doubts_ids(hits.request, instance.dialect)):
            # Slices of wrong ids are wasted.
            return False
        # Such an instance refuses a request that names no decode peer.
        needs_peer = instance.role == "prefill" and instance.handoff == "bootstrap"
        if needs_peer or instance.role == "decode" or not instance.can_pin("completions"):
            return False
        reuse_unsure = (selector.cache.approximate_slots() | selector.cache.hybrid_slots()) >> state.slot & 1
        return not reuse_unsure and choice.context.now >= self._health[instance.id].paused_until

    def _check_reuse(
        self, prefill: SlicedPrefill, rank: RankId, reuse: ExpectedReuse | None, outcome: Outcome, now: float
    ) -> bool:
        """False if the engine says that it computed part of the previous slice again."""
        health, cached = self._health.get(rank[0]), outcome.cached_tokens
        if health is None or reuse is None:
            return True
        # With speculative decoding an engine recomputes the last block of every hit.
        if cached is None or cached >= max(reuse.end - reuse.block_size, reuse.start + 1):
            if not prefill.stopped:
                health.reused()
            return True
        if reuse.overlapped:
            # An engine that shares its steps among prompts starts a slice before the one before has ended.
            health.no_overlap_until = now + MAX_PAUSE_SECONDS
        if not reuse.overlapped or cached < reuse.start:
            self._not_reused(prefill, rank, now)
        return False

    def _not_reused(self, prefill: SlicedPrefill, rank: RankId, now: float) -> None:
        if not prefill.stopped and (health := self._health.get(rank[0])):
            health.strike("not_reused", now)
        prefill.stop()

    def _close(self, key: Hashable, piece: Slice, reservation: Reservation, outcome: Outcome, now: float) -> None:
        del self._selector.ledger.reservations[key, piece]
        self._selector.reservations.close(reservation, outcome, now)
