"""What front ends report: the requests that they served, their calls to each rank, and their metrics."""

from typing import Literal

from msgspec import Struct

from coordinator.core.fleet import RankId
from coordinator.core.placement import Candidate
from coordinator.core.usage import UsageKind

Fallback = Literal["no_conductor", "no_tokenizer", "tokenize_failed", "engine_tokenize_failed"]
"""Why a request was routed without full knowledge of the caches."""

FailureCause = Literal[
    "refused",
    "broken",
    "timeout",
    "down",
    "error_reply",
    "busy",
    "not_held",
    "recomputed",
    "aborted",
    "no_socket",
    "unsupported",
]
"""What ended an attempt that failed."""


class RankActivity(Struct, array_like=True):
    """How one front end's calls to a rank have gone since its last heartbeat, and how many are open now.

    A client's 4xx is neither a success nor a failure.
    """

    rank: RankId
    open: int = 0
    succeeded: int = 0
    failed: int = 0
    unreachable: int = 0
    """Failures in which the connection was refused or broke."""
    flowing: bool = False
    """Whether any reply bytes arrived."""
    failed_last: bool = False


class MetricFamily(Struct, array_like=True):
    """One Prometheus metric with all its samples."""

    name: str
    kind: str
    documentation: str
    samples: list[tuple[str, dict[str, str], float]]


class AttemptRecord(Struct, kw_only=True):
    """Where one attempt of a request went, and why it failed if it did."""

    instance: str
    dp_rank: int
    decode_instance: str | None = None
    decode_dp_rank: int | None = None
    error: str | None = None


class Divergence(Struct):
    """Where a prompt first differs from an earlier one that it otherwise repeats."""

    position: int
    """Of the first token that differs from the earlier prompt."""
    message_index: int | None
    """In the request's own list of messages or input items."""
    role: str
    """That message's role; or "tools", "system" for a top-level system text, "prompt" for a plain one, or "unknown"."""
    lost_tokens: int
    """Tokens that both prompts have after that position, which the engine must compute again."""


class RequestRecord(Struct, kw_only=True):
    """What is kept of a request. It holds no prompt text."""

    request_id: str
    started_at: float
    path: str
    model: str | None = None
    key_name: str | None = None
    phase: str = "tokenizing"
    """tokenizing, queued, prefill, decode or done."""
    status: int | None = None
    error: str | None = None
    prompt_tokens: int | None = None
    """Our own count, until the engine has given its."""
    predicted_cached_tokens: int | None = None
    reported_cached_tokens: int | None = None
    reason: str | None = None
    miss_cause: str | None = None
    divergence: Divergence | None = None
    rendering_differs: str | None = None
    seconds: dict[str, float] = {}
    """Time spent in each phase."""
    attempts: list[AttemptRecord] = []
    candidates: tuple[Candidate, ...] = ()
    sliced_tokens: int = 0
    """Prompt tokens that were computed ahead in slices. They do not count as cached."""
    cached_tokens: int | None = None
    output_tokens: int | None = None
    """With `prompt_tokens` and `cached_tokens`, the usage. None for a request that is open or is charged nothing."""
    estimated: tuple[UsageKind, ...] = ()
    """The parts of the usage that no engine reported."""
    trace_id: str | None = None
