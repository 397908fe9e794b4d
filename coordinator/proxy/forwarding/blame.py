"""Decides which failures count against a rank's health, since a request can make every healthy engine fail."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from coordinator.core.fleet import RankId
from coordinator.proxy.forwarding.engine_response import LegFailure
from coordinator.proxy.forwarding.engines import Engines
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.request import RouteRequest
from engine_adapters.apis import COMPLETIONS

_MAY_FOLLOW_THE_REQUEST = ("error_reply", "broken", "timeout")
"""An engine that raises in mid-stream closes the connection, and a request can be too long for any rank's time."""


class Blame:
    """Counts a failure against a rank once another rank has served the same request, or a trial has failed too."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self._catalog = Catalog()
        self._trial_after = 1
        self._doubts: Counter[RankId] = Counter()
        """By rank, its failures since its last success that no other rank could be asked about."""
        self._trials: dict[RankId, asyncio.Task[None]] = {}

    def configure(self, catalog: Catalog, breaker_failures: int) -> None:
        self._catalog = catalog
        self._trial_after = breaker_failures
        self._doubts = Counter({rank: count for rank, count in self._doubts.items() if rank in catalog.pins})

    def note(self, failure: LegFailure) -> bool:
        """Returns whether the failure is suspect: whether the verdict must wait for the request's other attempts."""
        if failure.cause in ("refused", "broken"):
            self._engines.unreachable(failure.rank)
        if failure.cause == "refused":
            self._engines.failed(failure.rank)
        return failure.cause in _MAY_FOLLOW_THE_REQUEST

    def served(self, rank: RankId, suspects: list[RankId]) -> None:
        """The request is sound, so the ranks that failed it are not. Empties `suspects`."""
        while suspects:
            self._engines.failed(suspects.pop())
        if self._doubts:
            self._doubts.pop(rank, None)

    def not_retried(self, suspects: Sequence[RankId]) -> None:
        """For a request that got no further attempt. If it had failed more than once, the fault is its own."""
        if len(suspects) != 1 or (rank := suspects[0]) not in self._catalog.pins:
            return
        if not self._catalog.instances[rank[0]].generates_alone:
            self._engines.failed(rank)
            return
        self._doubts[rank] += 1
        if self._doubts[rank] >= self._trial_after and rank not in self._trials:
            self._trials[rank] = trial = asyncio.create_task(self._try(rank, self._catalog))
            trial.add_done_callback(lambda _: self._trials.pop(rank))

    async def _try(self, rank: RankId, catalog: Catalog) -> None:
        instance = catalog.instances[rank[0]]
        fields = {"model": instance.model, "prompt": "ping", "max_tokens": 1}
        body = RouteRequest(COMPLETIONS.route, JsonBody.of(fields), instance.model).body_for(
            instance, catalog.pins[rank]
        )
        try:
            failure = (await self._engines.call_for_one_token(rank, COMPLETIONS.path, body, b"")).as_failure()
        except LegFailure as error:
            failure = error
        doubts = self._doubts.pop(rank, 0)
        if doubts and failure is not None and failure.cause in _MAY_FOLLOW_THE_REQUEST:
            self._engines.failed(rank, doubts)
