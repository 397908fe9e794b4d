"""What operators have changed at run time, such as cordons, in a form that several processes can share.

Every supervisor and conductor keeps a copy, and passes all of it on when it changes. For each kind and target the
latest entry wins, so copies agree in whatever order they meet, and any one of them can restore the others.
"""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")

CORDON = "cordon"
"""True."""
DRAIN = "drain"
"""The Unix time at which a gradual drain ends."""
TRAFFIC_SHARE = "traffic_share"
LABELS = "labels"
"""Each is a pair: the new value, and that of the instance's source, which it replaces."""
INSTANCE_KINDS = (CORDON, DRAIN, TRAFFIC_SHARE, LABELS)
"""Their target is an instance's id, and they end when it leaves the fleet."""

MAX_OVERRIDES = 10_000


class Override(Struct, frozen=True):
    """One change. A value of None withdraws an earlier one."""

    kind: str
    target: str
    value: Any
    at: float
    """A Unix time, which is always later than that of the entry that it replaced."""


class Overrides:
    """The latest change of each kind to each target."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], Override] = {}

    def entries(self) -> list[Override]:
        return list(self._entries.values())

    def get(self, kind: str, target: str, value_type: type[T]) -> T | None:
        """None if there is no such change, or if its value has a form that this release does not know."""
        entry = self._entries.get((kind, target))
        if entry is None or entry.value is None:
            return None
        try:
            return msgspec.convert(entry.value, value_type)
        except msgspec.ValidationError:
            return None

    def set(self, kind: str, target: str, value: object, now: float) -> None:
        """It wins over the entry that we know, even if that came from a machine whose clock is ahead."""
        if (before := self._entries.get((kind, target))) is not None:
            now = max(now, math.nextafter(before.at, math.inf))
        # As it will be after a trip over a link, so that copies compare equal.
        self.merge([Override(kind, target, msgspec.json.decode(msgspec.json.encode(value)), now)])

    def withdraw(self, kind: str, target: str) -> None:
        """Ends the entry that we know, but not a later one that we have yet to hear of."""
        if (before := self._entries.get((kind, target))) is not None and before.value is not None:
            self.set(kind, target, None, before.at)

    def merge(self, entries: Iterable[Override]) -> list[Override]:
        """Returns those that were news."""
        news = []
        for entry in entries:
            before = self._entries.get(key := (entry.kind, entry.target))
            if math.isfinite(entry.at) and (before is None or (entry != before and _recency(entry) > _recency(before))):
                self._entries[key] = entry
                news.append(entry)
        if (surplus := len(self._entries) - MAX_OVERRIDES) > 0:
            for entry in sorted(self.entries(), key=lambda each: (each.value is not None, each.at))[:surplus]:
                del self._entries[entry.kind, entry.target]
        return [entry for entry in news if self._entries.get((entry.kind, entry.target)) is entry]


def _recency(entry: Override) -> tuple[float, str]:
    """Higher for the later entry. The value breaks a tie in the same way everywhere."""
    return entry.at, repr(entry.value)
