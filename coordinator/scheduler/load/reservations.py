"""The life of a reservation, from the choice of its rank to its release."""

from collections.abc import Hashable
from itertools import takewhile

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.placement import Outcome, Placement, PlacementRequest, PromptKeys
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.load.ledger import Ledger
from coordinator.scheduler.load.pending_blocks import PendingBlocks
from coordinator.scheduler.load.rank_state import DETACHED, TYPICAL_OUTPUT_TOKENS, RankState, Reservation
from coordinator.scheduler.load.speed import attention_pairs


def keys_for(state: RankState, request: PlacementRequest, cache: CacheView) -> PromptKeys | None:
    """The request's block hashes as this rank would compute them, if it has those."""
    if request.keys and state.instance is not None and state.slot != DETACHED:
        block_size = cache.block_size(state.instance.id)
        for keys in request.keys:
            if keys.block_size == block_size and keys.dialect == state.instance.dialect:
                return keys
    return None


def _booked_output_tokens(request: PlacementRequest) -> int:
    return max(min(request.max_output_tokens or TYPICAL_OUTPUT_TOKENS, TYPICAL_OUTPUT_TOKENS), 0)


class Reservations:
    """Opens and closes reservations, keeping the ledger, the pending blocks and the cache view in step."""

    def __init__(self, ledger: Ledger, pending: PendingBlocks, cache: CacheView) -> None:
        self._ledger = ledger
        self._pending = pending
        self._cache = cache

    def open(
        self, key: Hashable, request: PlacementRequest, placement: Placement, credit_tokens: int, now: float
    ) -> Reservation:
        """Reserves both legs. `credit_tokens` of the prompt do not count as load."""
        ledger = self._ledger
        state = ledger.state_of(placement.rank, request.model)
        keys = keys_for(state, request, self._cache)
        total = max(request.prompt_tokens, placement.cached_tokens + 1)
        pinned = state.instance is not None and state.instance.can_pin(request.route)
        reservation = ledger.reservations[key] = Reservation(
            request,
            state,
            keys,
            new_tokens=total - placement.cached_tokens,
            pairs=attention_pairs(total, placement.cached_tokens),
            active_tokens=total - credit_tokens,
            kv_tokens=total + _booked_output_tokens(request),
            sent=now,
            pinned=pinned,
            reports_first_token=request.streamed or placement.decode_rank is not None,
            timed=pinned and request.route != "other" and state.admission.sequences < state.admission.limit,
        )
        if keys is not None and keys.hashes:
            self._cache.routed(state.rank, request, keys, now)
            reservation.pending = self._pending.add(state.rank, request, keys)
            stores = len(keys.hashes) // HASH_BYTES * keys.block_size > placement.cached_tokens + keys.block_size
            if stores and pinned and not reservation.reports_first_token:
                reservation.watched = not self._cache.approximate_slots() >> state.slot & 1
        self.settle(state, now)
        state.hold(reservation.kv_tokens, reservation.active_tokens)
        state.start_prefill(reservation, now)
        ledger.take_turn(state)
        if placement.decode_rank is not None:
            reservation.decoder = ledger.state_of(placement.decode_rank, request.model)
            reservation.decoder.hold(reservation.kv_tokens, reservation.kv_tokens)
            ledger.take_turn(reservation.decoder)
        return reservation

    def admit(self, reservation: Reservation, now: float) -> RankState:
        """Counts a client's own request against the limits of the rank that generates its reply, and returns that."""
        state = reservation.decoder or reservation.state
        if reservation.request.route != "other":
            reservation.sequences = reservation.request.sequences
            state.admission.add(reservation.sequences, reservation.kv_tokens, reservation.sent)
            state.admission.incoming += reservation.sequences if reservation.decoder else 0
            state.publish_room(now)
        return state

    def prefilled(self, reservation: Reservation, now: float, *, seen: bool) -> None:
        if not reservation.tokens_left:
            return
        state = reservation.state
        samples, trusted = state.speed.samples, state.speed.trusted
        if seen and next(iter(state.prefilling)) is not reservation:
            # Engines prefill in order, so earlier requests that will never say so are done too.
            for earlier in list(takewhile(lambda other: other is not reservation, state.prefilling)):
                if not earlier.reports_first_token:
                    reservation.timed = False
                    self._end_prefill(earlier, now, seen=False)
        self._end_prefill(reservation, now, seen=seen)
        state.publish()
        if not trusted and state.speed.samples > samples:
            for other in self._ledger.ranks.values():
                if other.speed is state.speed:
                    other.predict_again()

    def blocks_stored(self, state: RankState, now: float) -> None:
        """A reply that is not streamed has no first token, but its prefill is over when its last block is stored."""
        self._pending.forget_faded(state.rank)
        while reservation := next((each for each in state.prefilling if each.watched), None):
            if reservation.keys is None or state.slot == DETACHED:
                return
            steps = self._cache.match(reservation.request, reservation.keys).device
            held = next((blocks for blocks, mask in steps if mask >> state.slot & 1), 0)
            if held < len(reservation.keys.hashes) // HASH_BYTES:
                return
            reservation.stored = True
            self._drop_pending(reservation)
            self.prefilled(reservation, now, seen=True)

    def awaits_blocks(self, state: RankState) -> bool:
        return bool(state.prefilling) or self._pending.is_fading(state.rank)

    def settle(self, state: RankState, now: float) -> None:
        """Ends, by the estimate, the prefills whose end nothing will show."""
        if state.prefilling and state.busy_until <= now:
            for reservation in list(
                takewhile(lambda each: not (each.reports_first_token or each.watched), state.prefilling)
            ):
                self._end_prefill(reservation, now, seen=False)
            state.publish()

    def close(self, reservation: Reservation, outcome: Outcome, now: float) -> None:
        state, request = reservation.state, reservation.request
        if not outcome.succeeded:
            self._drop_pending(reservation)
        # A whole reply of one token took as long as its prefill.
        brief = outcome.output_tokens if outcome.output_tokens is not None else request.max_output_tokens
        self.prefilled(reservation, now, seen=outcome.succeeded and brief is not None and brief <= 1)
        if outcome.succeeded and reservation.keys is not None and state.slot != DETACHED:
            # Where the engine chose the rank, its figure may be that of another.
            reported = outcome.cached_tokens if reservation.pinned else None
            self._cache.served(state.rank, request, reservation.keys, reservation.promised_tokens, reported, now)
        last = reservation.decoder or state
        last.release(reservation.kv_tokens, reservation.kv_tokens if reservation.decoder else reservation.active_tokens)
        last.publish()
        if reservation.sequences:
            self._make_room(reservation, outcome, now)
        self._ledger.close_if_gone(last)

    def _make_room(self, reservation: Reservation, outcome: Outcome, now: float) -> None:
        state, decoder = reservation.decoder or reservation.state, reservation.decoder
        state.admission.remove(reservation.sequences, reservation.kv_tokens, reservation.sent)
        if outcome.succeeded:
            output_tokens = outcome.output_tokens or _booked_output_tokens(reservation.request)
            elsewhere = reservation.state.seconds(reservation.new_tokens, reservation.pairs) if decoder else 0.0
            state.admission.learn_reply(now - reservation.sent, output_tokens, elsewhere, now)
        state.publish_room(now)

    def _end_prefill(self, reservation: Reservation, now: float, *, seen: bool) -> None:
        reservation.state.end_prefill(reservation, now, seen=seen)
        if reservation.pending is not None:
            self._pending.fade(reservation.pending, now)
            reservation.pending = None
        if reservation.decoder is not None:
            reservation.decoder.admission.incoming -= reservation.sequences
            reservation.state.release(reservation.kv_tokens, reservation.active_tokens)
            self._ledger.close_if_gone(reservation.state)

    def _drop_pending(self, reservation: Reservation) -> None:
        if reservation.pending is not None:
            self._pending.remove(reservation.pending)
            reservation.pending = None
