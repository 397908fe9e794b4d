"""The seam between the engine and a back end: a rank takes requests and produces tokens, scheduling them as it likes.

Every call, in both directions, is made on the engine's event loop and returns at once. A request is known by a ticket
that is never used again, so a late output cannot be mistaken for that of a newer request with the same id.
"""

from hashlib import blake2b
from typing import Protocol, runtime_checkable

from msgspec import Struct

from engine_adapters.npu_worker.core.events import Event
from engine_adapters.npu_worker.request import Output, Request


class RankInfo(Struct, frozen=True):
    """What a rank reports once it has started: its cache's size and the model's limits."""

    num_blocks: int
    block_size: int
    max_model_len: int
    dtype: str
    publishes_events: bool = True
    """If not, it does not know a request's cached tokens either."""
    vocab_size: int | None = None
    """None: the tokenizer's."""

    def group(self, model: str) -> str:
        """Workers can exchange KV only within one group."""
        return blake2b(repr((model.rstrip("/"), self.dtype, self.block_size)).encode(), digest_size=8).hexdigest()


class RankStats(Struct, frozen=True):
    """A rank's current load and its running totals."""

    running: int = 0
    waiting: int = 0
    free_blocks: int = 0
    free_slots: int = 0
    free_tokens: int = 0
    queried_tokens: int = 0
    hit_tokens: int = 0
    preemptions: int = 0
    received_tokens: int = 0
    failed_transfers: int = 0


class RankSink(Protocol):
    """Receives a rank's outputs, KV events and news of its failure."""

    def outputs(self, outputs: list[tuple[int, Output]]) -> None:
        """(ticket, output) pairs. The engine adds the id and the text, applies stop strings, and drops late ones."""

    def events(self, events: list[Event]) -> None: ...

    def failed(self, reason: str) -> None:
        """The rank is beyond use: its requests end with an error and the worker reports itself unhealthy."""


class Rank(Protocol):
    """One data-parallel rank of any back end, which takes requests and produces tokens."""

    async def start(self, sink: RankSink) -> RankInfo:
        """Raises SetupError."""

    def add(self, ticket: int, request: Request) -> None:
        """The request is valid, `max_tokens` is set, and `stop_token_ids` includes end-of-sequence unless ignored.

        May raise InvalidRequest. Otherwise an output with a `finish_reason` follows, unless `abort` comes first.
        """

    def abort(self, ticket: int) -> None:
        """Needs no answer. The ticket may have finished already."""

    def stats(self) -> RankStats: ...

    async def close(self) -> None: ...


@runtime_checkable
class CacheOwner(Protocol):
    """The extra methods of a rank whose KV blocks the worker manages itself."""

    def compute_locally(self, ticket: int) -> None:
        """Stops waiting for a peer's KV."""

    def refuse(self, request: Request) -> None:
        """The engine has turned the request away, so a peer need not keep KV for it."""

    async def clear_cache(self) -> bool:
        """False while any block is in use."""
