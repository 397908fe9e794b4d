"""What a model's recent prompts ask of a fleet, in terms that do not depend on the fleet's present size."""

from msgspec import Struct


class PrefillWork(Struct, frozen=True, array_like=True):
    """Prefill times, summed over the requests of one second."""

    seconds: float = 0.0
    """So many ranks are kept busy."""
    squares: float = 0.0
    """The sum of the squared times. A few long prefills cause more waiting than many short ones."""


class CacheStep(Struct, frozen=True, array_like=True):
    """The cached tokens that were last used in one interval."""

    tokens: int
    if_evicted: PrefillWork
    """What is added to the work if the caches cannot keep tokens for that long."""


class PromptDemand(Struct, frozen=True):
    """One model's prompts over the last few minutes."""

    model: str
    requests_per_second: float
    work: PrefillWork
    """If every conversation found its last turn in the cache."""
    working_set: tuple[CacheStep, ...] = ()
    """The most recently used first, which is the order in which a cache keeps them."""
