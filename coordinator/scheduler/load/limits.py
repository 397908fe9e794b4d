"""How much a rank can run at once, learnt from the load reports in which requests wait inside its engine."""

import math
from collections import deque
from typing import Literal

PEAK_REPORTS = 30
"""A limit is never below the most sequences that so many recent reports have shown."""
ENOUGH_EVIDENCE = 4
FIRST_PROBE_REPORTS = 2
MOST_PROBE_REPORTS = 16
"""A rank that is held at its limit is probed after a number of reports that doubles between these two."""
FULL_USAGE = 0.8
"""From this share of KV memory in use, a request of unknown size may be waiting for memory."""
RELAXED_USAGE = 0.5

Evidence = Literal[0, 1, 2]
"""How surely a report shows that requests wait for a running sequence to end: not at all, probably, or clearly."""


class SequenceLimit:
    """The number of running sequences at which an engine starts no more.

    Holding a rank at its limit hides whether the limit is right. So from time to time the rank is probed with one more
    request. If that waits, the limit stands. If it runs, the limit rises and the next probe is larger.
    """

    def __init__(self) -> None:
        self.sequences = math.inf
        self.probe = 0
        """How many more it may be sent for now."""
        self._recent: deque[int] = deque(maxlen=PEAK_REPORTS)
        self._suspected = self._evidence = 0
        self._held_reports = 0
        self._probe_after = FIRST_PROBE_REPORTS

    def take_report(self, running: int, evidence: Evidence, sent: int) -> None:
        """`sent` is how many sequences the rank has been given."""
        self._recent.append(running)
        if running > self._suspected:
            self._suspected, self._evidence = running, 0
        if running > self.sequences:
            self.sequences, self.probe = running, max(2 * self.probe, running // 4, 1)
            self._probe_after = FIRST_PROBE_REPORTS
        if evidence and running == max(self._recent):
            self._evidence = evidence + (self._evidence if running == self._suspected else 0)
            self._suspected = running
            if self._evidence >= ENOUGH_EVIDENCE:
                self._confirm(running)
        elif sent >= self.sequences:
            self._held_reports += 1
            if self._held_reports >= self._probe_after:
                self.probe = max(self.probe, 1)

    def _confirm(self, running: int) -> None:
        if self.probe and running == self.sequences:
            self._probe_after = min(2 * self._probe_after, MOST_PROBE_REPORTS)
        self.sequences, self.probe, self._held_reports = running, 0, 0


class MemoryLimit:
    """How many booked KV tokens fill a rank's memory.

    Bookings count a shared prefix once for each request and guess at the length of replies, so the rank's capacity
    says little. Each report gives the present ratio of bookings to memory, which also corrects a limit that is too low.
    """

    def __init__(self) -> None:
        self.tokens = math.inf
        self._last_estimate = 0.0

    def take_report(self, usage: float | None, running_tokens: float, out_of_memory: bool) -> None:
        """The limit holds from when a request waits for memory until much of it is free again."""
        if not usage or not running_tokens or not (out_of_memory or (self.tokens < math.inf and usage > RELAXED_USAGE)):
            self.tokens, self._last_estimate = math.inf, 0.0
            return
        estimate = running_tokens / usage
        # A request that ended since the engine measured its memory makes one estimate too low.
        self.tokens, self._last_estimate = max(estimate, self._last_estimate), estimate
