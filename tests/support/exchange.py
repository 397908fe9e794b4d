"""What a stand-in records of a request, and the faults that it can be told to show."""

from dataclasses import dataclass, field


class Rejected(Exception):
    """The engine refuses. With `late`, a streamed request learns of it by an error event in a 200 reply."""

    def __init__(self, status, message, late=False):
        super().__init__(message)
        self.status = status
        self.late = late


@dataclass
class Fault:
    """Applies to the next `times` requests (math.inf: all) on `rank` (None: any). `*_at` count tokens already sent."""

    times: float = 1
    rank: int | None = None
    status: int | None = None
    """Refuse with this status, after any `hold_at=0`."""
    late: bool = False
    """Send that refusal as the first event of a 200 reply."""
    hold_at: int | None = None
    """Stop here until `release()`. At 0 the prompt is not yet cached and no hand-off has begun."""
    hold_end: bool = False
    """Do all the work, but keep a reply that is not streamed until `release()`."""
    cut_at: int | None = None
    """Reset the connection, as a killed process does."""
    end_at: int | None = None
    """End the HTTP body properly, with no finish reason."""
    error_at: int | None = None
    """Send an error event and [DONE], as vLLM does when its core dies."""
    eos_at: int | None = None
    """The model ends its turn here, unless `min_tokens` forbids it."""
    recompute_at: int | None = None
    """End with vllm-ascend's stop reason "recomputed"."""
    segment_bytes: int | None = None
    """Write each event in pieces of this size, each in a TCP segment of its own."""
    padding_bytes: int = 0
    """Add an SSE comment of this size to each token."""


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    """With lower-case names."""
    raw: bytes
    peer_port: int
    body: dict = field(default_factory=dict)
    state: str = "open"
    """open, finished, rejected, cut (by a fault) or aborted (by the caller)."""
    error: str | None = None
    rank: int | None = None
    pinned: bool = False
    adapter: str | None = None
    prompt_ids: list[int] = field(default_factory=list)
    cached_tokens: int | None = None
    transferred: bool = False
    """Its KV cache went to, or came from, the other half of a hand-off."""
    output_tokens: int = 0
    sent: bytearray = field(default_factory=bytearray, repr=False)
    """The reply's body."""
