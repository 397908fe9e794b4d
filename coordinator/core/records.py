"""What front ends report: the requests that they served, their calls to each rank, and their metrics."""

from msgspec import Struct

from coordinator.core.fleet import RankId
from coordinator.core.placement import Candidate


class RankActivity(Struct, array_like=True):
    """Counts are since the last pulse, except `open`. A client's 4xx is neither a success nor a failure."""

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
    name: str
    kind: str
    documentation: str
    samples: list[tuple[str, dict[str, str], float]]


class AttemptRecord(Struct, kw_only=True):
    instance: str
    dp_rank: int
    decode_instance: str | None = None
    decode_dp_rank: int | None = None
    error: str | None = None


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
    predicted_cached_tokens: int | None = None
    reported_cached_tokens: int | None = None
    reason: str | None = None
    miss_cause: str | None = None
    seconds: dict[str, float] = {}
    """Time spent in each phase."""
    attempts: list[AttemptRecord] = []
    candidates: tuple[Candidate, ...] = ()
