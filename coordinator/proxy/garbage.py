"""When a front end runs a full garbage collection.

One walks every list and object of every open request while all streams wait, and Python would start it just when
clients are adding the most of those. So it is put off until few bodies are open. Young objects are collected as usual.
"""

import gc

YOUNG_OBJECTS = 20_000
DUE_AFTER_COLLECTIONS = 10
"""Of the middle generation, as in Python's own rule."""
QUIET_BODY_BYTES = 4 << 20
LONGEST_DELAY_SECONDS = 300.0
_NEVER = 1 << 30


def take_over_full_collections() -> None:
    """Also exempts everything that has been imported."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, 10, _NEVER)


class FullCollections:
    """Runs a full collection that is due once it is cheap, or long overdue."""

    def __init__(self) -> None:
        self._due_since: float | None = None

    def tick(self, now: float, held_body_bytes: int) -> None:
        if gc.get_count()[2] < DUE_AFTER_COLLECTIONS:
            return
        if self._due_since is None:
            self._due_since = now
        if held_body_bytes <= QUIET_BODY_BYTES or now - self._due_since >= LONGEST_DELAY_SECONDS:
            self._due_since = None
            gc.collect()
