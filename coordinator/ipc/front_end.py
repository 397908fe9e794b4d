"""The link between the supervisor and each of its front ends, over an inherited socket pair.

A front end is started as `python -m coordinator.proxy CONTROL_FD`. It listens once it is configured, drains on
SIGTERM or when the link closes, and ignores SIGINT and SIGHUP, which are the supervisor's to act on.
"""

from typing import Any

import msgspec
from msgspec import Struct

from coordinator.config.schema import Config, ModelConfig
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Candidate
from coordinator.ipc.channel import Call, Message, Reply
from engine_adapters.profile import Route


class EngineAccess(Struct, frozen=True):
    api_key: str | None = None
    ca_file: str | None = None


class Configure(Message):
    """The whole state, sent at start and after every change."""

    index: int
    """Which of the `listen.processes` front ends this is."""
    config: Config
    """With the real `listen.port`, and with `conductor.urls` naming our own conductor if we run one."""
    models: list[ModelConfig]
    """Every known model, even with no instance up, with its name and, if known, its tokenizer."""
    instances: list[Instance]
    access: dict[str, EngineAccess]
    """By instance id."""


class Listening(Message):
    error: str | None = None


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


class Pulse(Message):
    """Sent four times a second, and at once after a failure. Ranks that are left out have nothing open."""

    ranks: list[RankActivity]
    has_conductor: bool = False


class GetMetrics(Call):
    pass


class MetricFamily(Struct, array_like=True):
    name: str
    kind: str
    documentation: str
    samples: list[tuple[str, dict[str, str], float]]


class Metrics(Reply):
    """Every sample can be added to its twin from another front end."""

    families: list[MetricFamily]


class ExplainRequest(Call):
    body: bytes
    token_ids: bool = False
    only_instance: str | None = None


class ExplainReply(Reply):
    status: int
    document: dict[str, Any]


class Tokenize(Call):
    """Local token ids for a body, once the model's tokenizer has loaded or failed to."""

    model: str
    dialect: str
    route: Route
    body: bytes


class Tokenized(Reply):
    token_ids: list[int] | None
    error: str | None = None
    hybrid: bool = False
    """Whether the model's config shows layers that keep only part of a prefix."""


class Probe(Call):
    """Sends a completion to these very ranks, the way that a client's would be sent, but without a placement."""

    body: bytes
    rank: RankId
    decode_rank: RankId | None
    timeout_seconds: float


class Probed(Reply):
    error: str | None = None
    cached_tokens: int | None = None
    handed_over: bool = False
    """Whether decode was given the prefill's blocks, rather than left to compute the prompt."""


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


class GetRequests(Call):
    """The request with this id; or, with no id, the newest ones, open or finished."""

    request_id: str | None = None
    open_only: bool = False
    limit: int = 100


class CancelRequest(Call):
    """Answered by the Requests that were cancelled."""

    request_id: str


class Requests(Reply):
    records: list[RequestRecord]


ToFrontEnd = Configure | GetMetrics | ExplainRequest | Tokenize | Probe | GetRequests | CancelRequest
FromFrontEnd = Listening | Pulse | Metrics | ExplainReply | Tokenized | Probed | Requests

to_front_end = msgspec.msgpack.Decoder(ToFrontEnd)
from_front_end = msgspec.msgpack.Decoder(FromFrontEnd)
