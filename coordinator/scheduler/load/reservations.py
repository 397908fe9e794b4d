"""The life of a ticket, from its reservation to its release, in the ledger, the overlay and the cache view."""

from collections.abc import Hashable
from itertools import takewhile

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.placement import Outcome, Placement, PlacementRequest, PromptKeys
from coordinator.scheduler.cache_view import CacheView
from coordinator.scheduler.load.ledger import Ledger
from coordinator.scheduler.load.pending_blocks import PendingBlocks
from coordinator.scheduler.load.rank_state import DETACHED, TYPICAL_OUTPUT_TOKENS, RankState, Reservation
from coordinator.scheduler.load.speed import attention_pairs


class Reservations:
    def __init__(self, ledger: Ledger, overlay: PendingBlocks, cache: CacheView) -> None:
        self._ledger = ledger
        self._overlay = overlay
        self._cache = cache

    def keys_for(self, account: RankState, demand: PlacementRequest) -> PromptKeys | None:
        if demand.keys and account.instance is not None and account.slot != DETACHED:
            block_size = self._cache.block_size(account.instance.id)
            for keys in demand.keys:
                if keys.block_size == block_size and keys.dialect == account.instance.dialect:
                    return keys
        return None

    def open(
        self, key: Hashable, demand: PlacementRequest, placement: Placement, credit_tokens: int, now: float
    ) -> Reservation:
        """Reserves both legs. `credit_tokens` of the prompt do not count as load."""
        ledger = self._ledger
        account = ledger.account(placement.rank, demand.model)
        keys = self.keys_for(account, demand)
        total = max(demand.prompt_tokens, placement.cached_tokens + 1)
        pinned = account.instance is not None and account.instance.can_pin(demand.route)
        ticket = ledger.tickets[key] = Reservation(
            demand,
            account,
            keys,
            new_tokens=total - placement.cached_tokens,
            pairs=attention_pairs(total, placement.cached_tokens),
            active_tokens=total - credit_tokens,
            kv_tokens=total + max(min(demand.max_output_tokens or TYPICAL_OUTPUT_TOKENS, TYPICAL_OUTPUT_TOKENS), 0),
            sent=now,
            pinned=pinned,
            reports_first_token=demand.streamed or placement.decode_rank is not None,
            timed=pinned and demand.route != "other",
        )
        if keys is not None and keys.hashes:
            self._cache.routed(account.rank, demand, keys, now)
            ticket.expected = self._overlay.add(account.rank, demand, keys)
            stores = len(keys.hashes) // HASH_BYTES * keys.block_size > placement.cached_tokens + keys.block_size
            if stores and pinned and not ticket.reports_first_token:
                ticket.watched = not self._cache.approximate_slots() >> account.slot & 1
        self.settle(account, now)
        account.hold(ticket.kv_tokens, ticket.active_tokens)
        account.start_prefill(ticket, now)
        ledger.take_turn(account)
        if placement.decode_rank is not None:
            ticket.decoder = ledger.account(placement.decode_rank, demand.model)
            ticket.decoder.hold(ticket.kv_tokens, ticket.kv_tokens)
            ledger.take_turn(ticket.decoder)
        return ticket

    def prefilled(self, ticket: Reservation, now: float, *, seen: bool) -> None:
        if ticket.prefilled:
            return
        account = ticket.account
        samples, trusted = account.curve.samples, account.curve.trusted
        if seen and next(iter(account.prefilling)) is not ticket:
            # Engines prefill in order, so earlier requests that will never say so are done too.
            for earlier in list(takewhile(lambda other: other is not ticket, account.prefilling)):
                if not earlier.reports_first_token:
                    ticket.timed = False
                    self._end_prefill(earlier, now, seen=False)
        self._end_prefill(ticket, now, seen=seen)
        account.publish()
        if not trusted and account.curve.samples > samples:
            for other in self._ledger.accounts.values():
                if other.curve is account.curve:
                    other.reckon_afresh()

    def blocks_stored(self, account: RankState, now: float) -> None:
        """A reply that is not streamed has no first token, but its prefill is over when its last block is stored."""
        self._overlay.forget_faded(account.rank)
        while ticket := next((each for each in account.prefilling if each.watched), None):
            if ticket.keys is None or account.slot == DETACHED:
                return
            steps = self._cache.match(ticket.demand, ticket.keys).device
            held = next((blocks for blocks, mask in steps if mask >> account.slot & 1), 0)
            if held < len(ticket.keys.hashes) // HASH_BYTES:
                return
            self._drop_expected(ticket)
            self.prefilled(ticket, now, seen=True)

    def awaits_blocks(self, account: RankState) -> bool:
        return bool(account.prefilling) or self._overlay.is_fading(account.rank)

    def settle(self, account: RankState, now: float) -> None:
        """Ends, by the estimate, the prefills whose end nothing will show."""
        if account.prefilling and account.busy_until <= now:
            for ticket in list(
                takewhile(lambda each: not (each.reports_first_token or each.watched), account.prefilling)
            ):
                self._end_prefill(ticket, now, seen=False)
            account.publish()

    def close(self, ticket: Reservation, outcome: Outcome, now: float) -> None:
        account, demand = ticket.account, ticket.demand
        if not outcome.succeeded:
            self._drop_expected(ticket)
        # A whole reply of one token took as long as its prefill.
        brief = outcome.output_tokens if outcome.output_tokens is not None else demand.max_output_tokens
        self.prefilled(ticket, now, seen=outcome.succeeded and brief is not None and brief <= 1)
        if outcome.succeeded and ticket.keys is not None and account.slot != DETACHED:
            # Where the engine chose the rank, its figure may be that of another.
            reported = outcome.cached_tokens if ticket.pinned else None
            self._cache.served(account.rank, demand, ticket.keys, ticket.promised_tokens, reported, now)
        last = ticket.decoder or account
        last.let_go(ticket.kv_tokens, ticket.kv_tokens if ticket.decoder else ticket.active_tokens)
        last.publish()
        self._ledger.close_if_gone(last)

    def _end_prefill(self, ticket: Reservation, now: float, *, seen: bool) -> None:
        ticket.account.end_prefill(ticket, now, seen=seen)
        if ticket.expected is not None:
            self._overlay.fade(ticket.expected, now)
            ticket.expected = None
        if ticket.decoder is not None:
            ticket.account.let_go(ticket.kv_tokens, ticket.active_tokens)
            self._ledger.close_if_gone(ticket.account)

    def _drop_expected(self, ticket: Reservation) -> None:
        if ticket.expected is not None:
            self._overlay.remove(ticket.expected)
            ticket.expected = None
