"""A gateway keeps the headers of a request and of its reply, and is told only what to change in them."""

from typing import NamedTuple, Self

HeaderPairs = list[tuple[bytes, bytes]]


class HeaderChanges(NamedTuple):
    """What turns one set of headers into another."""

    replaced: dict[bytes, list[bytes]]
    """By name, all the values that it is to have."""
    removed: list[bytes]

    @classmethod
    def between(cls, present: HeaderPairs, wanted_lines: bytes) -> Self:
        """Pseudo-headers, such as `:path`, stay unless the lines give them another value."""
        have, want = _by_name(present), _by_name(_pairs(wanted_lines))
        removed = [name for name in have if name not in want and not name.startswith(b":")]
        return cls({name: values for name, values in want.items() if have.get(name) != values}, removed)

    def with_header(self, name: bytes, value: bytes) -> "HeaderChanges":
        return HeaderChanges(self.replaced | {name: [value]}, [each for each in self.removed if each != name])


def _pairs(lines: bytes) -> HeaderPairs:
    return [(name, value) for name, _, value in (line.partition(b": ") for line in lines.split(b"\r\n") if line)]


def _by_name(pairs: HeaderPairs) -> dict[bytes, list[bytes]]:
    values: dict[bytes, list[bytes]] = {}
    for name, value in pairs:
        values.setdefault(name.lower(), []).append(value)
    return values
