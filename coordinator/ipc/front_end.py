"""The link between the supervisor and each of its front ends, over an inherited socket pair.

A front end is started as `python -m coordinator.proxy`. It listens once it is configured, drains on SIGTERM or when
the link closes, and ignores SIGINT and SIGHUP, which are the supervisor's to act on.
"""

from typing import Any

import msgspec

from coordinator.config.schema import Config, ModelConfig
from coordinator.core.fleet import EngineAccess, Instance, RankId
from coordinator.core.records import MetricFamily, RankActivity, RequestRecord
from coordinator.ipc.channel import Call, Message, Reply
from engine_adapters.profile import Route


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
    is_ready: bool = True
    """False until the fleet has been discovered, and again once `serve` is stopping."""
    accepting: bool = True
    """False while the `serve` that this one is to replace still takes all connections."""
    holds: dict[str, float] = msgspec.field(default_factory=dict)
    """For each model whose requests are held, the Unix time at which they go on."""
    probe_token: str = ""
    """What the supervisor's health probes carry. One that reaches us shows that an instance's URL is our own."""


class Leaving(Message):
    """The coordinator will stop, so clients should be asked to close their connections."""

    replaced: bool = False
    """Another `serve` now accepts on our sockets. The front end stops at once, and gives clients longer to move."""


class Listening(Message):
    """A front end serves the inference port, or will as soon as it may; or it says why it cannot."""

    error: str | None = None


class Heartbeat(Message):
    """Sent four times a second, and at once after a failure. Ranks that are left out have nothing open."""

    ranks: list[RankActivity]
    has_conductor: bool = False
    waiting: dict[str, int] = msgspec.field(default_factory=dict)
    """As `ModelGate.take_waiting` gives it."""


class SearchModels(Message):
    """A client has named an unknown model, so the engines should be asked again what they serve."""


class ModelsSearched(Message):
    """The engines have been asked. What they said has already come as Configure."""


class GetMetrics(Call):
    """Asks a front end for its metrics."""


class Metrics(Reply):
    """Every sample can be added to its twin from another front end."""

    families: list[MetricFamily]


class ExplainRequest(Call):
    """Asks a front end where this request body would go, and why."""

    body: bytes
    token_ids: bool = False
    only_instance: str | None = None


class ExplainReply(Reply):
    """The HTTP status and the JSON with which /explain answers."""

    status: int
    document: dict[str, Any]


class Tokenize(Call):
    """Local token ids for a body, once the model's tokenizer has loaded or failed to."""

    model: str
    dialect: str
    route: Route
    body: bytes


class Tokenized(Reply):
    """The answer to Tokenize: the ids, or why there are none."""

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
    """The answer to Probe: the engine's count of cached tokens, or the error."""

    error: str | None = None
    cached_tokens: int | None = None
    handed_over: bool = False
    """Whether decode was given the prefill's blocks, rather than left to compute the prompt."""


class GetRequests(Call):
    """The request with this id; or, with no id, the newest ones, open or finished."""

    request_id: str | None = None
    open_only: bool = False
    limit: int = 100


class CancelRequest(Call):
    """Answered by the Requests that were cancelled."""

    request_id: str


class Requests(Reply):
    """The records of the requests that a call asked for."""

    records: list[RequestRecord]


ToFrontEnd = (
    Configure | Leaving | ModelsSearched | GetMetrics | ExplainRequest | Tokenize | Probe | GetRequests | CancelRequest
)
FromFrontEnd = Listening | Heartbeat | SearchModels | Metrics | ExplainReply | Tokenized | Probed | Requests

to_front_end = msgspec.msgpack.Decoder(ToFrontEnd)
from_front_end = msgspec.msgpack.Decoder(FromFrontEnd)
