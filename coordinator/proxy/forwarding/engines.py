"""Calls to engines: the pools, each phase's timeout, and the tally that the supervisor judges health by."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from coordinator.config.schema import Timeouts
from coordinator.core.fleet import EngineAccess, Instance, RankId
from coordinator.core.records import RankActivity
from coordinator.proxy.forwarding.engine_response import CommentSink, EngineResponse, LegFailure
from coordinator.proxy.http.client import ConnectionPool, Request
from coordinator.routing.cached_counts import CachedCounts
from coordinator.routing.request import EngineBody
from engine_adapters.apis import PASS_THROUGH, Api
from engine_adapters.profile import RANK_HEADER

_PIN = RANK_HEADER.encode() + b": %d\r\n"
_JSON = b"content-type: application/json\r\n"
_DOWN = "the instance stopped answering"


class Engines:
    """Calls the fleet's instances, times the calls out, and counts how they went on each rank."""

    def __init__(self) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self.cached_counts = CachedCounts()
        self._timeouts = Timeouts()
        self._pools: dict[str, ConnectionPool] = {}
        self._down: set[str] = set()
        self._open: set[EngineResponse] = set()
        self._activity: dict[RankId, RankActivity] = {}

    def configure(self, instances: Sequence[Instance], access: Mapping[str, EngineAccess], timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self.cached_counts.keep_only(instances)
        old, self._pools = self._pools, {}
        self._down = down = set()
        for instance in instances:
            wanted = (instance.url, access.get(instance.id, EngineAccess()))
            pool = old.get(instance.id)
            reusable = pool is not None and (pool.url, pool.access) == wanted
            self._pools[instance.id] = old.pop(instance.id) if reusable else ConnectionPool(*wanted)
            if instance.state == "down":
                down.add(instance.id)
        for pool in old.values():
            pool.close()
        for reply in self._open:
            if reply.rank[0] in down and reply.transport is not None and not reply.may_move:
                reply.fail("down", _DOWN)

    def pool(self, rank: RankId) -> ConnectionPool:
        if (pool := self._pools.get(rank[0])) is None:
            raise LegFailure(rank, "refused", "the instance has left the fleet")
        return pool

    @property
    def open_calls(self) -> int:
        return len(self._open)

    def request(
        self, rank: RankId, method: bytes, target: bytes, headers: bytes, body: EngineBody, credentials: bytes
    ) -> Request:
        headers += self.added_headers(rank, body, credentials)
        return self.pool(rank).request(method, target, headers, body.content)

    def added_headers(self, rank: RankId, body: EngineBody, credentials: bytes) -> bytes:
        """The rank's pin, the priority, and the client's `credentials` unless the instance has a key of its own."""
        headers = credentials if self.pool(rank).access.api_key is None else b""
        if body.header_pin is not None:
            headers += _PIN % body.header_pin
        return headers + body.priority_header

    async def post(self, rank: RankId, path: str, body: EngineBody, credentials: bytes) -> bytes:
        """For the routing core's own calls. They say nothing of an instance's health: the client's request will."""
        try:
            reply = await self.call_for_one_token(rank, path, body, credentials)
        except LegFailure as failure:
            raise ConnectionError(failure.detail) from None
        if reply.status != 200:
            raise ConnectionError(f"the engine answered {reply.status}")
        return reply.held()

    async def call_for_one_token(self, rank: RankId, path: str, body: EngineBody, credentials: bytes) -> EngineResponse:
        """The whole reply, closed. Raises LegFailure."""
        request = self.request(rank, b"POST", path.encode(), _JSON, body, credentials)
        reply = await self.call(rank, request, PASS_THROUGH, streamed=False, one_token=True)
        self.close(reply)
        return reply

    async def call(
        self,
        rank: RankId,
        request: Request,
        api: Api,
        streamed: bool,
        one_token: bool = False,
        on_comment: CommentSink | None = None,
    ) -> EngineResponse:
        """Returns once the reply is ready; the caller must then `close` it. Raises LegFailure."""
        pool = self.pool(rank)
        connection = pool.take_idle()
        while True:
            reused = connection is not None
            connection = connection or await pool.connect(rank, self._timeouts.connect_seconds)
            if rank[0] in self._down:
                # It went down since the placement, as during the other leg. A frozen engine still takes connections.
                connection.transport.abort()
                raise LegFailure(rank, "down", _DOWN)
            reply = self.expect(rank, api, streamed, one_token)
            reply.on_comment = on_comment
            try:
                connection.send(request, reply)
                await reply.wait_ready()
                return reply
            except BaseException as error:
                self.close(reply)
                went_stale = reused and not connection.answered
                if not (went_stale and isinstance(error, LegFailure) and error.cause == "broken"):
                    raise
                connection = None

    def expect(self, rank: RankId, api: Api, streamed: bool, one_token: bool = False) -> EngineResponse:
        """A reply that is yet to come. It is held to the timeouts until it is given to `close`."""
        timeouts = self._timeouts
        seconds = timeouts.first_token_seconds if streamed or one_token else timeouts.whole_reply_seconds
        reply = EngineResponse(rank, api, streamed, time.monotonic() + seconds)
        self._open.add(reply)
        return reply

    async def local_address(self, rank: RankId) -> str:
        """Our address on the route to an instance."""
        pool = self.pool(rank)
        connection = pool.take_idle() or await pool.connect(rank, self._timeouts.connect_seconds)
        pool.idle[connection] = time.monotonic()
        return str(connection.transport.get_extra_info("sockname")[0])

    def close(self, reply: EngineResponse) -> None:
        reply.close()
        self._open.discard(reply)
        if reply.moved and reply.status == 200 and reply.failure is None:
            self._tally(reply.rank).flowing = True

    def succeeded(self, rank: RankId) -> None:
        tally = self._tally(rank)
        tally.succeeded += 1
        tally.failed_last = False

    def failed(self, rank: RankId, count: int = 1) -> None:
        tally = self._tally(rank)
        tally.failed += count
        tally.failed_last = True
        self.on_failure()

    def unreachable(self, rank: RankId) -> None:
        """Has the instance's health checked at once."""
        self._tally(rank).unreachable += 1
        self.on_failure()

    def sweep(self, now: float) -> None:
        """Timeouts are checked here, a few times a second, so that a token need not reset a timer."""
        next_token_due = now + self._timeouts.between_tokens_seconds
        flowing = set()
        for reply in self._open:
            if reply.ready and (reply.moved or reply.paused):
                if reply.moved:
                    flowing.add(reply.rank)
                reply.moved, reply.deadline = False, next_token_due
            elif reply.deadline < now and reply.transport is not None:
                reply.fail("timeout", "the next token did not come in time" if reply.ready else "no reply came in time")
        for rank in flowing:
            self._tally(rank).flowing = True
        for pool in self._pools.values():
            if pool.idle:
                pool.close_idle(now)

    def take_activity(self, open_ranks: Iterable[RankId]) -> list[RankActivity]:
        for rank, count in Counter(open_ranks).items():
            self._tally(rank).open = count
        activity, self._activity = self._activity, {}
        return list(activity.values())

    def _tally(self, rank: RankId) -> RankActivity:
        return self._activity.get(rank) or self._activity.setdefault(rank, RankActivity(rank))
