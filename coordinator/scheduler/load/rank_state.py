"""The work in flight on one rank. Each rank keeps its row of the load table up to date."""

import math
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from coordinator.core.fleet import EngineLoad, Instance, RankId
from coordinator.core.placement import PlacementRequest, PromptKeys, RankLoad
from coordinator.scheduler.load.admission import RankAdmission
from coordinator.scheduler.load.pending_blocks import PendingPrompt
from coordinator.scheduler.load.speed import PrefillModel, PrefillSampler, attention_pairs
from coordinator.scheduler.load.table import LoadTable

SEQUENCE_SHARE = 0.25
"""What one running sequence adds to a newcomer's wait, as a share of the rank's fixed time for a prefill."""

TYPICAL_OUTPUT_TOKENS = 512
"""The KV memory booked for a reply, unless the request asks for fewer tokens."""

MAX_STEP_TOKENS = 16_384
"""About the most that engines prefill in one step. Any more only waits inside them."""

STEP_NEIGHBOURS = 8
"""How many of the next prefills are checked for having shared a step with one that has ended."""

DETACHED = -1
"""The slot of a rank that is not in the fleet but still has open requests. No request is given this spare row."""


@dataclass(slots=True, eq=False)
class Reservation:
    """One attempt that has been given a rank."""

    request: PlacementRequest
    state: "RankState"
    keys: PromptKeys | None
    new_tokens: int
    pairs: float
    active_tokens: int
    kv_tokens: int
    sent: float
    pinned: bool
    reports_first_token: bool
    """Whether the front end will say when its prefill is done."""
    promised_tokens: int = 0
    decoder: "RankState | None" = None
    pending: PendingPrompt | None = None
    """Its entry in `PendingBlocks`."""
    watched: bool = False
    """Whether the end of its prefill will show in the rank's events."""
    stored: bool = False
    """Whether it has shown there, with the blocks that we predicted."""
    timed: bool = True
    """Whether its prefill's time may teach the speed model."""
    is_slice: bool = False
    sequences: int = 0
    """How many places it takes in the batch of the rank that generates its reply."""
    tokens_left: int = 0
    """Of `new_tokens`, those that the rank has yet to compute. 0 once the prefill is over."""


class RankState:
    """One rank's open requests, and when its prefills should end."""

    def __init__(self, rank: RankId, speed: PrefillModel, table: LoadTable) -> None:
        self.rank = rank
        self.instance: Instance | None = None
        self.slot = DETACHED
        self.table = table
        self.speed = speed
        self.sampler = PrefillSampler(speed)
        self.admission = RankAdmission()
        self.prefilling: dict[Reservation, None] = {}
        self.in_flight = 0
        self.prefill_tokens = 0
        self.active_tokens = 0
        self.kv_tokens = 0
        self.capacity_tokens = math.inf
        self.turn = 0.0
        self.busy_until = -math.inf
        self.report: EngineLoad | None = None
        self.reported = -math.inf
        self._pairs = 0.0
        self.late_after = math.inf
        self._peak_in_flight = 0
        self._last_surplus = self._foreign = self._foreign_waiting = self._foreign_kv_tokens = 0

    def seconds(self, new_tokens: float, pairs: float) -> float:
        return self.sampler.slowdown.factor * self.speed.seconds(new_tokens, pairs)

    def prefill_seconds(self, total_tokens: float, cached_tokens: float) -> float:
        return self.seconds(total_tokens - cached_tokens, attention_pairs(total_tokens, cached_tokens))

    @property
    def overhead_seconds(self) -> float:
        return self.sampler.slowdown.factor * self.speed.a

    @property
    def own_overhead_seconds(self) -> float:
        """The part of `overhead_seconds` in which the engine does nothing else of use."""
        return self.sampler.slowdown.factor * self.speed.own_a

    @property
    def awaits_next_step(self) -> bool:
        """Whether the last prefill sent is a client's own, and is still behind the one that was running then."""
        if len(self.prefilling) < 2:
            return False
        last = next(reversed(self.prefilling))
        return not last.is_slice and last.sent > self.sampler.last_finish

    @property
    def is_backed_up(self) -> bool:
        """Whether more than a step's worth of tokens waits behind the running prefill."""
        return self.prefill_tokens > MAX_STEP_TOKENS and (
            self.prefill_tokens - next(iter(self.prefilling)).tokens_left > MAX_STEP_TOKENS
        )

    @property
    def idle_at(self) -> float:
        """When its prefills will be done if they share one step, as they do on an engine that batches."""
        return self.busy_until - self.overhead_seconds * len(self.prefilling)

    def hold(self, kv_tokens: int, active_tokens: int) -> None:
        self.in_flight += 1
        self.kv_tokens += kv_tokens
        self.active_tokens += active_tokens
        self._peak_in_flight = max(self._peak_in_flight, self.in_flight)

    def release(self, kv_tokens: int, active_tokens: int) -> None:
        self.in_flight -= 1
        self.kv_tokens -= kv_tokens
        self.active_tokens -= active_tokens

    def start_prefill(self, reservation: Reservation, now: float) -> None:
        # While a first token is awaited, work counts from when that was due: lateness is reckoned apart.
        start = self.busy_until if self.late_after < math.inf else max(self.busy_until, now)
        self.busy_until = start + self.seconds(reservation.new_tokens, reservation.pairs)
        if not self.prefilling and reservation.reports_first_token and self.speed.trusted:
            self.late_after = self.busy_until
        self.prefilling[reservation] = None
        reservation.tokens_left = reservation.new_tokens
        self.prefill_tokens += reservation.tokens_left
        self._pairs += reservation.pairs

    def end_prefill(self, reservation: Reservation, now: float, *, seen: bool) -> None:
        """`seen` means that the rank finished it just now; otherwise it failed, or its end is only inferred."""
        del self.prefilling[reservation]
        self.prefill_tokens -= reservation.tokens_left
        reservation.tokens_left = 0
        self._pairs -= reservation.pairs
        if seen:
            decoding = self.in_flight + self._foreign > len(self.prefilling) + 1
            self.sampler.finished(reservation.new_tokens, reservation.pairs, decoding, reservation.sent, now)
            self.sampler.doubtful |= not reservation.timed
            self.sampler.cached_tokens += reservation.request.prompt_tokens - reservation.new_tokens
            for other in islice(self.prefilling, STEP_NEIGHBOURS):
                self.sampler.still_running(other.new_tokens, other.sent)
        if not self.prefilling:
            self.sampler.flush()
            self._pairs, self.busy_until, self.late_after = 0.0, -math.inf, math.inf
            return
        left = self.seconds_left()
        self.busy_until = now + left if seen else min(self.busy_until, now + left)
        head = next(iter(self.prefilling))
        punctual = head.reports_first_token and self.speed.trusted
        self.late_after = now + self.seconds(head.new_tokens, head.pairs) if punctual else math.inf
        if not seen and self.busy_until > now:
            # Part of the next gap between first tokens went on this reservation.
            head.timed = False

    def predict_again(self) -> None:
        """Call it when the learnt speed has changed too much for earlier predictions to stand."""
        if self.prefilling:
            started = max(next(iter(self.prefilling)).sent, self.sampler.last_finish)
            self.busy_until = started + self.seconds_left()
        self.publish()

    def seconds_left(self) -> float:
        return self.seconds(self.prefill_tokens, self._pairs) + (len(self.prefilling) - 1) * self.overhead_seconds

    def take_report(self, report: EngineLoad | None, now: float) -> None:
        """A report is older than the ledger, so only a surplus that two reports show counts as foreign traffic."""
        if report and report.kv_usage is not None and not 0 <= report.kv_usage < math.inf:
            report = replace(report, kv_usage=None)
        self.report, self.reported = report, now
        foreign_before = self._foreign
        surplus = max(report.running + report.waiting - self._peak_in_flight, 0) if report else 0
        self._foreign = min(surplus, self._last_surplus)
        self._last_surplus, self._peak_in_flight = surplus, self.in_flight
        self._foreign_waiting = min(self._foreign, report.waiting) if report else 0
        self._foreign_kv_tokens = self._foreign * TYPICAL_OUTPUT_TOKENS
        if report and report.kv_usage and self._foreign and self.capacity_tokens < math.inf:
            self._foreign_kv_tokens = max(int(report.kv_usage * self.capacity_tokens) - self.kv_tokens, 0)
        if self._foreign or foreign_before:
            self.publish()
        self.publish_room(now)

    def publish_room(self, now: float) -> None:
        table, slot, admission = self.table, self.slot, self.admission
        admission.update(self.report is not None, self.overhead_seconds, now)
        if slot != DETACHED:
            table.full_ranks += (admission.room <= 0) - (table.room.item(slot) <= 0)
            table.room[slot], table.turnover_seconds[slot] = admission.room, admission.turnover_seconds

    def publish(self) -> None:
        table, slot, factor = self.table, self.slot, self.sampler.slowdown.factor
        sequences = self.in_flight + self._foreign
        table.busy_until[slot] = self.busy_until
        table.late_after[slot] = self.late_after
        table.extra_seconds[slot] = factor * (
            SEQUENCE_SHARE * self.speed.a * sequences + self._foreign_waiting * self.speed.typical_seconds
        )
        table.factor[slot] = factor
        table.sequences[slot] = sequences
        table.active_tokens[slot] = self.active_tokens
        decoding = sequences - len(self.prefilling) - self._foreign_waiting
        table.total_decoding += decoding - table.decoding.item(slot)
        table.decoding[slot] = decoding
        table.kv_tokens[slot] = kv_tokens = self.kv_tokens + self._foreign_kv_tokens
        table.kv_share[slot] = kv_tokens / self.capacity_tokens
        table.turn[slot] = self.turn

    def load(self, queued: int, queued_seconds: float, now: float) -> RankLoad:
        factor, speed = self.sampler.slowdown.factor, self.speed
        usage = self.report.kv_usage if self.report else None
        if usage is None and self.capacity_tokens < math.inf:
            usage = min(self.kv_tokens / self.capacity_tokens, 1.0)
        backlog = max(self.busy_until - now, 0.0) + self._foreign_waiting * factor * speed.typical_seconds
        self.publish_room(now)
        admission = self.admission
        until_room = max(admission.sequences + queued - admission.limit, 0.0) * admission.turnover_seconds
        return RankLoad(
            in_flight=self.in_flight,
            queued=queued,
            prefill_tokens=self.prefill_tokens,
            backlog_seconds=max(backlog + queued_seconds, until_room),
            kv_usage=usage,
            speed=(factor * speed.a, factor * speed.b, factor * speed.c) if speed.trusted else None,
            max_running=round(admission.limit) if admission.limit < math.inf else None,
        )
