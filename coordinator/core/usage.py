"""The tokens that a request is charged for."""

from typing import Literal, NamedTuple

UsageKind = Literal["prompt", "cached", "output"]


class Usage(NamedTuple):
    """One request's tokens, however many attempts and slices it took."""

    prompt: int
    cached: int
    """A part of `prompt`."""
    output: int
    estimated: tuple[UsageKind, ...] = ()
    """The counts that are ours, because the engine gave none."""
