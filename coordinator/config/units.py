"""Durations and sizes written with a unit, for keys that end in `_seconds` or `_bytes`."""

import re
from typing import NamedTuple

_AMOUNT = r"(\d{1,18}(?:\.\d{1,9})?) ?([a-z]+) ?"


class Units(NamedTuple):
    """The units that one kind of key accepts, each with its worth in the key's own unit."""

    factors: dict[str, float]
    example: str
    most_parts: int = 1
    """A duration may be a sum, such as 1m30s."""

    def parse(self, text: str) -> float | None:
        text = text.lower().replace("\xa0", " ")
        if not re.fullmatch(f"(?:{_AMOUNT}){{1,{self.most_parts}}}", text, re.ASCII):
            return None
        parts = re.findall(_AMOUNT, text)
        if any(unit not in self.factors for _, unit in parts):
            return None
        return sum(float(amount) * self.factors[unit] for amount, unit in parts)


_DURATIONS = Units(
    {"ms": 0.001}
    | dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1)
    | dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60)
    | dict.fromkeys(("h", "hr", "hour", "hours"), 3600)
    | dict.fromkeys(("d", "day", "days"), 86400),
    "30s, 500ms or 5m",
    most_parts=4,
)
_SIZES = Units(
    {"b": 1, "bytes": 1}
    | {prefix + end: 1024**power for power, prefix in enumerate("kmg", 1) for end in ("", "b", "i", "ib")},
    "64KB or 64MB",
)


def units_of(key: str | int) -> Units | None:
    return {"seconds": _DURATIONS, "bytes": _SIZES}.get(str(key).rpartition("_")[2])
