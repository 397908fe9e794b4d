"""The members of a body that would take far more memory as objects than as text, and so are not built.

They are still checked, and reach the engine as they came.
"""

from itertools import pairwise
from typing import Any

from coordinator.routing.json_outline import Outline, too_large

FREE_WEIGHT = 80 << 10
"""About 6 MiB of objects: a chat of 10,000 one-word messages, or of 2,500 tool calls with their results."""
BYTES_PER_WEIGHT = 24
MAX_UNBUILT_MEMBERS = 8


class Unbuilt:
    """Stands for the value of such a member."""

    __slots__ = ("entries", "start", "text")

    def __init__(self, text: memoryview, entries: int, start: list[Any]) -> None:
        self.text = text
        self.entries = entries
        self.start = start
        """The first entries, if it is a list."""

    def __bytes__(self) -> bytes:
        return bytes(self.text)


def dense_members(outline: Outline, size_bytes: int) -> set[int]:
    """By their places in `member_bounds`, those that must stay unbuilt for the rest to fit. Raises RoutingError."""
    limit = FREE_WEIGHT + size_bytes // BYTES_PER_WEIGHT
    if (excess := outline.member_weights[-1] - limit) <= 0:
        return set()
    weights = [after - before for before, after in pairwise(outline.member_weights)]
    sizes = [end - start for start, end in pairwise(outline.member_bounds)]
    densest = sorted(range(len(weights)), key=lambda member: sizes[member] // BYTES_PER_WEIGHT - weights[member])
    for count, member in enumerate(densest[:MAX_UNBUILT_MEMBERS], 1):
        if (excess := excess - weights[member]) <= 0:
            return set(densest[:count])
    raise too_large(f"more than {MAX_UNBUILT_MEMBERS} members with too many strings, lists and objects for their size")
