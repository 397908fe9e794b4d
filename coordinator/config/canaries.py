"""Checks of `traffic_share` and `labels`, wherever they come from."""

import re
from collections.abc import Mapping

from coordinator.config.errors import quoted

MAX_LABELS = 16
MAX_LABEL_CHARS = 128
_LABEL_NAME = re.compile(r"[A-Za-z0-9][\w./-]*", re.ASCII)
_ROUNDING = 1e-9
_NAMED_SHARES = 8


def labels_fault(labels: Mapping[str, str]) -> str | None:
    if len(labels) > MAX_LABELS:
        return f"there are {len(labels)} labels, and an instance may have {MAX_LABELS}"
    for name, value in labels.items():
        if len(name) > MAX_LABEL_CHARS or not _LABEL_NAME.fullmatch(name):
            return f"{quoted(name)} is not a label's name; use up to {MAX_LABEL_CHARS} letters, digits and . _ - /"
        if not (0 < len(value) <= MAX_LABEL_CHARS and value.isprintable()):
            return f"the value of {quoted(name)} must be 1 to {MAX_LABEL_CHARS} printable characters"
    return None


def shares_fault(shares: Mapping[str, float | None]) -> str | None:
    """`shares` has the `traffic_share` of each of one model's instances, by id."""
    given = {name: share for name, share in shares.items() if share}
    if (total := sum(given.values())) <= 1 + _ROUNDING:
        return None
    parts = [f"{name} has {share:g}" for name, share in given.items()]
    listed = ", ".join(parts[:_NAMED_SHARES]) + (", ..." if len(parts) > _NAMED_SHARES else "")
    return f"the model's traffic shares would add up to {total:g}, which is more than 1: {listed}"
