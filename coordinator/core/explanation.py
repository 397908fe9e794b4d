"""The answer to "where would this request go, and why?"."""

from msgspec import UNSET, Struct, UnsetType

from coordinator.core.placement import Candidate, Reason
from coordinator.core.records import Divergence, Fallback


class ChosenRank(Struct):
    """One rank of one instance."""

    instance: str
    dp_rank: int


class NotTokenized(Struct):
    """Why the prompt's token ids are not known."""

    reason: Fallback
    detail: str


class Explanation(Struct):
    """Where a request would go now, and what it would find in the cache."""

    prompt_tokens: int
    reason: Reason
    chosen: ChosenRank
    candidates: tuple[Candidate, ...]
    miss_cause: str | None
    warnings: list[str]
    decode: ChosenRank | UnsetType = UNSET
    fallback: NotTokenized | UnsetType = UNSET
    divergence: Divergence | UnsetType = UNSET
    rendering_differs: str | UnsetType = UNSET
    token_ids: list[int] | UnsetType | None = UNSET
