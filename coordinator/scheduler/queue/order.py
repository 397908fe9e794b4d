"""The order in which waiters go."""

from collections.abc import Callable

from coordinator.scheduler.queue.waiter import Waiter

SortKey = tuple[float, ...]
Order = Callable[[Waiter], SortKey]
"""The lowest key goes first. A key is taken when a waiter joins the queue and each time that it is matched again."""

AGEING = 0.1
"""Each second waited counts as this many seconds less work, so a long prompt cannot starve."""
DEFERRED_AGEING = 1.0


def shortest_first(waiter: Waiter) -> SortKey:
    """By priority, then deferred waiters last, then by the prefill that is left, less a credit for the wait."""
    ageing = DEFERRED_AGEING if waiter.deferred else AGEING
    return waiter.request.priority, waiter.deferred, waiter.seconds + ageing * waiter.ageing_since
