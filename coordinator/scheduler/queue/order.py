"""The order in which waiters go."""

from collections.abc import Callable

from coordinator.scheduler.queue.waiter import Waiter

SortKey = tuple[float, ...]
Order = Callable[[Waiter], SortKey]
"""The lowest key goes first. A key is taken when a waiter joins the queue and each time that it is matched again."""

AGEING = 0.1
"""Each second waited counts as this many seconds less work, so a long prompt cannot starve."""


def shortest_first(waiter: Waiter) -> SortKey:
    """By priority, then deferred waiters last, then by the prefill that is left, less a credit for the wait."""
    return waiter.request.priority, waiter.deferred, waiter.seconds + AGEING * waiter.ageing_since
