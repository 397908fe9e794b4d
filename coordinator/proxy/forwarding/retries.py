"""Whether a request that failed gets another attempt, and where it must not go."""

from coordinator.config.schema import Retries
from coordinator.core.fleet import RankId
from coordinator.core.placement import Placement
from coordinator.proxy.forwarding.engine_response import LegFailure
from coordinator.routing.token_bucket import TokenBucket

MAX_UNCOUNTED_ATTEMPTS = 32
_LIKELY_TO_RECUR = ("error_reply", "busy", "timeout", "not_held", "aborted", "unsupported")


def new_budget() -> TokenBucket:
    """Enough for the errors of one bad instance until its breaker opens, but not to multiply a fleet-wide overload."""
    return TokenBucket(rate=10, size=200)


class RetryPlan:
    """One request's attempts so far, and what they allow next."""

    def __init__(self, settings: Retries, budget: TokenBucket) -> None:
        self.failures: list[LegFailure] = []
        self.suspects: list[RankId] = []
        """The ranks whose failures may have been the request's own fault."""
        self.sliced_tokens: dict[RankId, int] = {}
        """By rank, the prompt tokens that its attempts' slices have left in that cache."""
        self.unable: tuple[RankId, ...] = ()
        """Ranks that lack something that the request needs, whether or not they have been tried."""
        self._settings = settings
        self._budget = budget
        self._counted = 0

    @property
    def avoid(self) -> tuple[RankId, ...]:
        return tuple({failure.rank for failure in self.failures if failure.cause != "recomputed"}.union(self.unable))

    def allows_retry(self, failure: LegFailure, now: float) -> bool:
        self.failures.append(failure)
        if failure.cause in ("refused", "not_held", "recomputed", "unsupported"):
            # No work was lost, or none by anybody's fault.
            return len(self.failures) < MAX_UNCOUNTED_ATTEMPTS
        self._counted += 1
        if self._counted >= self._settings.max_attempts:
            return False
        return failure.cause in ("broken", "down", "aborted") or self._budget.take(now)

    def is_futile(self, placement: Placement) -> bool:
        """The scheduler offers a rank that has failed us only when there is no other."""
        ranks = (placement.rank, placement.decode_rank)
        instances = {rank[0] for rank in ranks if rank is not None}
        for failure in self.failures:
            if failure.cause == "refused" and failure.rank[0] in instances:
                return True
            # A pair is tried again all the same: either half can fail because of the other, or of the transfer.
            if failure.cause in _LIKELY_TO_RECUR and ranks == (failure.rank, None):
                return True
        return False
