"""What the scheduler is asked and what it answers. These values also travel between processes."""

from typing import Literal, get_args

from msgspec import Struct

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.content import Content, MediaText
from coordinator.core.fleet import RankId
from engine_adapters.profile import Route

Reason = Literal[
    "cache_hit",
    "cold",
    "load",
    "round_robin",
    "previous_response",
    "no_tokens",
    "no_conductor",
    "unpinned",
    "content_match",
    "cache_key",
]
"""`cold`: no rank has the prefix. `load`: the rank was chosen for its load, not for its cache.

`content_match`: the rank served a request that begins with the same content, further than our token ids show.
`cache_key`: nothing matches, and the rank served the last request with this `prompt_cache_key`.
`unpinned`: the engine picks the rank. It is what clients are told, and is never in a `Placement`.
"""

MissCause = Literal["new_prefix", "evicted", "traded_for_load", "silent_rank", "tokenizer_disagreement"]
"""The causes that every release's front end can decode."""

MissDetail = Literal["cordoned", "rank_down", "rank_removed", "cleared", "diverged"]
"""Causes that the first release counts as `new_prefix`. Only a front end can find `diverged`."""

AnyMissCause = Literal[MissCause, MissDetail]

MISS_FIELDS: dict[AnyMissCause | None, tuple[MissCause | None, str | None]] = {
    **{cause: (cause, None) for cause in (None, *get_args(MissCause))},
    **{detail: ("new_prefix", detail) for detail in get_args(MissDetail)},
}
"""A placement's `miss_cause` and `miss_detail` for each cause."""


class PromptKeys(Struct, frozen=True, array_like=True):
    """A prompt as the instances of one dialect and block size see it."""

    dialect: str
    block_size: int
    tokens: int
    hashes: bytes
    """One little-endian 64-bit hash for each whole block, up to the first image."""
    tail: int = 0
    """A checksum of the ids after the last whole block. 0 if there are none, or they are not known."""

    @property
    def max_hit_blocks(self) -> int:
        """An engine always computes the last token."""
        return min(len(self.hashes) // HASH_BYTES, (self.tokens - 1) // self.block_size)


class PlacementRequest(Struct, frozen=True, omit_defaults=True):
    """What the scheduler is told of a request: its size and its block hashes, and no ids but those after an image."""

    model: str
    prompt_tokens: int
    """All prompts of a batch together; an estimate if the request was not tokenized."""
    keys: tuple[PromptKeys, ...] = ()
    route: Route = "completions"
    adapter: str | None = None
    salt: str | None = None
    streamed: bool = True
    max_output_tokens: int | None = None
    priority: int = 0
    """Lower goes first, as in vLLM."""
    avoid: tuple[RankId, ...] = ()
    """Ranks that have failed this request. Other instances come first, then their siblings, and they come last."""
    only_instance: str | None = None
    among: tuple[str, ...] | None = None
    """The only instances that its sender may use, if a gateway has named some."""
    handoff: bool = True
    """False if the request cannot be split between a prefill and a decode instance."""
    sliceable: bool = False
    """Whether its sender has the prompt's exact ids for every dialect in `keys`, and will send slices of them."""
    team: str = ""
    """The name of its key. Teams of one priority share a model's ranks fairly."""
    share: float = 1.0
    """Its team's weight."""
    max_wait_seconds: float | None = None
    """It is refused with `wait_too_long` rather than wait longer than this in the queue."""
    sequences: int = 1
    """How many places it takes in an engine's batch: one for each of its prompts."""
    content: Content | None = None
    complete_ids: bool = False
    """Whether `keys` are of the whole prompt, and are not cut short at an image."""
    passed_over: tuple[RankId, ...] = ()
    """As `avoid`, but they have not failed: the scheduler fills it in for the sake of a canary or a drain."""
    media_text: tuple[MediaText, ...] = ()

    @property
    def prefix_hashes(self) -> bytes:
        """Eight bytes for each block, or for each part of the content if ids are lacking, to compare prompts by."""
        if self.content is not None and not self.complete_ids:
            return self.content.hashes
        return self.keys[0].hashes if self.keys else b""

    def prefix_tokens(self, hashes: int) -> int:
        """The tokens that so many of `prefix_hashes` stand for."""
        if self.content is not None and not self.complete_ids:
            return int(self.prompt_tokens * self.content.share(hashes))
        return hashes * self.keys[0].block_size


class Candidate(Struct, frozen=True):
    """A rank that could take a request, with its match and its predicted cost."""

    instance: str
    dp_rank: int
    cached_tokens: int
    """What the rank's events say that it would report from device memory: whole blocks, never the last token."""
    in_flight: int
    cost_seconds: float
    approximate: bool = False
    """`cached_tokens` comes from our own earlier placements: the rank has no events, or the match is by content."""


class Placement(Struct, frozen=True, omit_defaults=True):
    """The rank chosen for one attempt, and why."""

    rank: RankId
    """The rank that prefills. Where it cannot be pinned, this is its instance's best rank."""
    reason: Reason
    cached_tokens: int = 0
    """Predicted, with the blocks of requests in flight."""
    decode_rank: RankId | None = None
    miss_cause: MissCause | None = None
    queued_seconds: float = 0.0
    candidates: tuple[Candidate, ...] = ()
    """The best few in a real placement; every rank that could take the prompt in an explanation."""
    sliced_tokens: int = 0
    """How many of `cached_tokens` the request's own slices computed. The other fields describe it before them."""
    miss_detail: str | None = None
    """A `MissDetail`, typed as text so that a later release's conductor may add to them."""
    rendering_differs: str | None = None
    """The feature that is blamed, if our ids for an earlier request like this one were not the engine's."""

    @property
    def exact_miss_cause(self) -> str | None:
        return self.miss_detail if self.miss_detail and self.miss_detail in MISS_FIELDS else self.miss_cause


class Slice(Struct, frozen=True, array_like=True):
    """The start of a waiting request's prompt, to be sent to a rank as a one-token completion that fills its cache."""

    rank: RankId
    tokens: int
    """Counted from the prompt's first token."""


class Refusal(Struct, frozen=True):
    """Why a request gets no rank.

    `queue_timeout` is for the scheduler's limit on waiting and `wait_too_long` for the request's own. Both come at once
    when the wait is known to be too long.
    """

    cause: Literal["no_instance", "queue_full", "queue_timeout", "wait_too_long"]
    retry_after_seconds: float = 1.0


class Outcome(Struct, frozen=True, array_like=True):
    """How an attempt ended. None means that the engine did not say, never zero."""

    succeeded: bool
    cached_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens: int | None = None


class RankLoad(Struct, frozen=True):
    """One rank in the ledger."""

    in_flight: int = 0
    queued: int = 0
    prefill_tokens: int = 0
    backlog_seconds: float = 0.0
    kv_usage: float | None = None
    speed: tuple[float, float, float] | None = None
    """Learnt (a, b, c) of prefill seconds = a + b * new + c * new * (total + cached)."""
    max_running: int | None = None
    """How many sequences it runs at once, if that is configured or has been learnt."""


class TeamQueue(Struct, frozen=True):
    """One team's requests for one model, at one priority."""

    model: str
    team: str
    priority: int
    share: float
    queued: int
    running: int
    longest_wait_seconds: float


class WorkingSet(Struct, frozen=True):
    """The KV cache that a model's conversations need, against what its ranks have."""

    model: str
    deferred: int
    """Requests with little in the cache that wait until the warm ones leave time for them."""
    waiting_tokens: int
    """The uncached tokens of those, and of those that were refused and are expected back."""
    held_tokens: int
    capacity_tokens: int | None
    """None until every rank has stated its capacity or shown it by evicting."""


class SliceStatus(Struct, frozen=True):
    """How slices have fared on one instance."""

    instance: str
    sent: int = 0
    failed: int = 0
    not_reused: int = 0
    paused: Literal["failed", "not_reused"] | None = None
    """Why the instance is sent no slices for now."""
