"""What `Router.route` gives its caller."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from coordinator.core.placement import Outcome
from coordinator.routing.conductor_client import Lease
from engine_adapters.apis.usage import read_counts


@dataclass(slots=True, eq=False)
class OpenPlacement:
    """A rank that is reserved for one request, what to send to it, and the means to report how that went."""

    url: str
    """The instance's base URL."""
    path: str
    instance: str
    dp_rank: int
    cached_tokens: int
    """How many prompt tokens the engine should report as cached."""
    reason: str
    headers: dict[str, str] = field(repr=False)
    """The content type, the rank's pin, and the instance's key if it has one."""
    body: bytes = field(repr=False)
    _lease: Lease = field(repr=False)
    _read_reply: Callable[[bytes], tuple[int | None, int | None]] = field(repr=False)
    """Gives a reply's counts of cached and output tokens."""
    has_failed: bool = field(default=False, init=False)

    def first_token(self) -> None:
        """Says that a streamed reply has begun, which frees the rank for the next prompt and teaches its speed."""
        self._lease.prefill_done()

    def usage(
        self,
        reply: Mapping[str, Any] | bytes | None = None,
        *,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        """Passes on the engine's counts: its whole reply, its last event or its `usage`; or the numbers themselves.

        The cached count corrects what is believed of the rank's cache. A later call keeps the counts that it lacks.
        """
        raw = reply if isinstance(reply, bytes) else json.dumps(dict(reply or {}), default=str).encode()
        for count in (cached_tokens, output_tokens):
            if count is not None and (type(count) is not int or not 0 <= count < 1 << 32):
                raise ValueError(f"a count of tokens must be a whole number from 0 up, not {count!r}")
        (cached, output), earlier = self._read_reply(raw), self._lease.outcome
        self._lease.outcome = Outcome(
            succeeded=not self.has_failed,
            # Some engines leave out a zero, so a stream's last event reads as 0 even if its first gave the count.
            cached_tokens=_first_known(cached_tokens, cached or None, earlier.cached_tokens, cached),
            output_tokens=_first_known(output_tokens, output, earlier.output_tokens),
            prompt_tokens=_prompt_tokens(raw) or earlier.prompt_tokens,
        )

    def failed(self) -> None:
        """Says that the engine could not be reached or broke off. Its health is checked at once."""
        self.has_failed = True


def _prompt_tokens(reply: bytes) -> int | None:
    """From a whole reply, an event or a bare `usage`."""
    document = reply.strip().removeprefix(b"data:")
    counts = read_counts(document) or read_counts(b'{"usage":%b}' % document)
    return counts[0].prompt if 0 in counts else None


def _first_known(*counts: int | None) -> int | None:
    return next((count for count in counts if count is not None), None)
