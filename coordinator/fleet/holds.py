"""Holds on a model's traffic. They are kept among the overrides, so that replicas share them."""

from coordinator.core.overrides import Overrides

HOLD = "hold"
"""An operator's. Its value is the Unix time at which it ends."""
CLEARING = "clearing"
"""The same, while caches are cleared. Ending one kind leaves the other in force."""


def hold_ends(overrides: Overrides, now: float) -> dict[str, float]:
    """For each model that is held, the Unix time at which its requests go on."""
    ends: dict[str, float] = {}
    for entry in overrides.entries():
        if entry.kind in (HOLD, CLEARING) and (end := overrides.get(entry.kind, entry.target, float) or 0.0) > now:
            ends[entry.target] = max(end, ends.get(entry.target, end))
    return ends
