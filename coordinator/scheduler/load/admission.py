"""Whether a rank has room for another sequence, and how soon it will if not."""

import math

from coordinator.scheduler.load.limits import MemoryLimit, SequenceLimit

REPLY_MEMORY = 32
REFILL_STEPS = 2.0
REFILL_SECONDS = 0.005
"""A finished sequence's place stays empty for so many engine steps, and for a trip through our own processes."""
RATE_REPLIES = 2.0
"""The rate at which replies end is averaged over the time of so many, so it soon falls when longer ones begin."""
TOLERATED_IDLE_SHARE = 0.03
"""If places would be empty for more of the time than this, their next requests are sent ahead."""


class RankAdmission:
    """The sequences that one rank has been given to generate, against what it can run. Slices are not among them."""

    def __init__(self) -> None:
        self.stated_limit: int | None = None
        """As configured, or as the engine says."""
        self.learnt = SequenceLimit()
        self.memory = MemoryLimit()
        self.requests = self.sequences = self.kv_tokens = 0
        self.incoming = 0
        """Of the sequences, those that a prefill instance has yet to hand over."""
        self.limit = math.inf
        """How many sequences it can run, by their number or by their present size."""
        self.room = math.inf
        """How many more it may be sent. It is full at 0 or less."""
        self.turnover_seconds = 0.0
        """The time from one sequence's end to the next while it is full."""
        self._ended = 0
        """Sequences that have ended while others of the same request run on."""
        self._sent_total = 0.0
        self._replies = 0
        self._recent_ends = self._last_end = 0.0
        self._reply_seconds = self._reply_tokens = self._prefill_seconds = 0.0

    def forget_limits(self) -> None:
        self.learnt, self.memory = SequenceLimit(), MemoryLimit()

    def add(self, sequences: int, kv_tokens: int, sent: float) -> None:
        self.requests += 1
        self.sequences += sequences
        self.kv_tokens += kv_tokens
        self._sent_total += sent

    def remove(self, sequences: int, kv_tokens: int, sent: float) -> None:
        self.requests -= 1
        self.sequences -= sequences
        self.kv_tokens -= kv_tokens
        self._sent_total = self._sent_total - sent if self.requests else 0.0
        self._ended = max(self._ended - (sequences - 1), 0)

    def take_count(self, in_engine: int) -> None:
        """Only the engine knows how much is left of a request with many sequences."""
        self._ended = self.sequences - max(min(in_engine, self.sequences), self.requests)

    def learn_reply(self, seconds: float, output_tokens: int, prefill_seconds: float, now: float) -> None:
        """`prefill_seconds` is the part of `seconds` that was spent on a prefill instance."""
        self._recent_ends, self._last_end = self._ends_lately(now) + 1, now
        self._replies += 1
        share = 1 / min(self._replies, REPLY_MEMORY)
        self._reply_seconds += share * (seconds - self._reply_seconds)
        self._reply_tokens += share * (output_tokens - self._reply_tokens)
        self._prefill_seconds += share * (prefill_seconds - self._prefill_seconds)

    def update(self, has_reports: bool, step_seconds: float, now: float) -> None:
        """Works out `limit`, `room` and `turnover_seconds`. Without reports nothing would correct a learnt limit."""
        limit = allowed = math.inf
        if self.stated_limit is not None:
            limit = allowed = self.stated_limit
        elif has_reports:
            limit, allowed = self.learnt.sequences, self.learnt.sequences + self.learnt.probe
        if limit < math.inf:
            allowed += self._spare(limit, step_seconds, now) + self._ended
        if has_reports and self.kv_tokens:
            fitting = self.memory.tokens * self.sequences / self.kv_tokens
            limit, allowed = min(limit, fitting), min(allowed, fitting)
        self.limit, self.room = max(limit, 1.0), allowed - self.sequences
        # Replies that are still open can show that replies are long before any has ended.
        mean_age = now - self._sent_total / self.requests if self.requests else 0.0
        self.turnover_seconds = max(self._reply_seconds, mean_age, step_seconds) / self.limit

    def _spare(self, limit: float, step_seconds: float, now: float) -> int:
        """How many requests must be on their way or in the engine's own queue to keep its batch full."""
        if not self._reply_seconds:
            return 0
        step_seconds = min(step_seconds, self._reply_seconds / max(self._reply_tokens, 1.0))
        refill_seconds = REFILL_STEPS * step_seconds + REFILL_SECONDS + self._prefill_seconds
        empty_places = refill_seconds * self._ends_lately(now) / (RATE_REPLIES * self._reply_seconds)
        return math.ceil(min(empty_places, limit)) if empty_places > TOLERATED_IDLE_SHARE * limit else 0

    def _ends_lately(self, now: float) -> float:
        if not self._reply_seconds:
            return 0.0
        return self._recent_ends * math.exp(-max(now - self._last_end, 0.0) / (RATE_REPLIES * self._reply_seconds))
