"""One attempt's calls to engines: a single leg, or prefill and decode in the order that their hand-off needs."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self

from coordinator.core.fleet import Instance, RankId
from coordinator.proxy.continuation.stream_writer import NotContinuable
from coordinator.proxy.forwarding.callbacks import Callbacks
from coordinator.proxy.forwarding.engine_response import CommentSink, EngineResponse, LegFailure
from coordinator.proxy.forwarding.engines import Engines
from coordinator.proxy.upstream import UpstreamRequest
from coordinator.routing.catalog import Catalog
from engine_adapters import handoff
from engine_adapters.apis.fields import Edits

PREFILL_REPLY_SECONDS = 2.0
"""How long after the decode half's end the prefill half's reply is still waited for."""


class Legs:
    """The calls of one attempt. Leaving the `with` block stops whatever the engines are still doing for it."""

    def __init__(
        self,
        catalog: Catalog,
        engines: Engines,
        callbacks: Callbacks,
        upstream: UpstreamRequest,
        request_id: str,
        on_prefilled: Callable[[], None] = lambda: None,
        on_comment: CommentSink | None = None,
    ) -> None:
        self.handed_over = False
        self._prefill_reply: EngineResponse | None = None
        self._has_two_legs = False
        self._upstream = upstream
        self._request = upstream.request
        self._on_prefilled = on_prefilled
        self._on_comment = on_comment
        self._request_id = request_id
        self._catalog = catalog
        self._engines = engines
        self._callbacks = callbacks
        self._replies: list[EngineResponse] = []
        self._tasks: list[asyncio.Task[EngineResponse]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        for reply in self._replies:
            self._engines.close(reply)

    async def open(self, rank: RankId, decode_rank: RankId | None) -> EngineResponse:
        """The reply for the client, once it is ready. It may be a 4xx of either leg. Raises LegFailure."""
        if decode_rank is None:
            return await self._call(rank, {}, self._request.streamed)
        self._has_two_legs = True
        order = handoff.ORDER[self.instance(rank).handoff]
        if order == "prefill_first":
            return await self._prefill_first(rank, decode_rank)
        if order == "decode_first":
            return await self._decode_first(rank, decode_rank)
        return await self._together(rank, decode_rank)

    def instance(self, rank: RankId) -> Instance:
        """As it was when the attempt was placed."""
        return self._catalog.instances[rank[0]]

    async def cached_tokens(self, rank: RankId, usage: bytes) -> int | None:
        """As reported by the rank that prefilled; `usage` is from the reply of `rank`.

        A decode instance counts the blocks that it was handed, so its own count is of no use.
        """
        if running := [task for task in self._tasks if not task.done()]:
            # A short reply can overtake that of its own prefill.
            await asyncio.wait(running, timeout=PREFILL_REPLY_SECONDS)
        if self._prefill_reply is not None:
            rank, usage = self._prefill_reply.rank, self._prefill_reply.held()
        elif self._has_two_legs:
            return None
        return self._engines.cached_counts.read(self.instance(rank), self._request.api, usage)

    async def _prefill_first(self, rank: RankId, decode_rank: RankId) -> EngineResponse:
        prefill = await self._prefill(rank, self._prefill_edits(rank))
        if prefill.error_status():
            return prefill
        edits = handoff.decode_edits(prefill.held())
        self.handed_over = bool(edits)
        return await self._call(decode_rank, edits, self._request.streamed)

    async def _decode_first(self, rank: RankId, decode_rank: RankId) -> EngineResponse:
        try:
            url = await self._callbacks.url(await self._engines.local_address(decode_rank))
        except OSError as error:
            raise LegFailure(decode_rank, "busy", f"cannot open the callback port: {error}") from None
        with self._callbacks.expect() as (self._request_id, callback):
            same_id = self._request.api.shared_id_edits(self._request.body.fields, self._request_id)
            edits = handoff.layerwise_decode_edits(url) | same_id
            decode = self._start(self._call(decode_rank, edits, self._request.streamed))
            either: list[asyncio.Future[Any]] = [decode, callback]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if decode.done():
                return decode.result()
            self.handed_over = True
            prefill = self._start(self._prefill(rank, self._prefill_edits(rank, callback.result()) | same_id))
            return await _both(prefill, decode)

    async def _together(self, rank: RankId, decode_rank: RankId) -> EngineResponse:
        instance = self.instance(rank)
        edits = handoff.bootstrap_edits(
            instance.profile,
            instance.bootstrap_host or self._engines.pool(rank).host,
            instance.bootstrap_port,
            self._catalog.pins[rank],
            len(instance.ranks),
            self._request.batch_size,
        )
        self.handed_over = True
        prefill = self._start(self._prefill(rank, edits))
        return await _both(prefill, self._start(self._call(decode_rank, edits, self._request.streamed)))

    def _prefill_edits(self, rank: RankId, callback: bytes | None = None) -> Edits:
        kind = self.instance(rank).handoff
        return handoff.prefill_edits(kind, self._request.api, self._request.body.fields, callback)

    async def _prefill(self, rank: RankId, edits: Edits) -> EngineResponse:
        reply = await self._call(rank, edits, streamed=False, is_prefill=True)
        if not reply.error_status():
            self._prefill_reply = reply
            self._engines.succeeded(rank)
            self._on_prefilled()
        return reply

    async def _send(self, rank: RankId, edits: Edits, streamed: bool, is_prefill: bool) -> EngineResponse:
        upstream, request = self._upstream, self._request
        headers = b"%bx-request-id: %b\r\n" % (upstream.headers, self._request_id.encode())
        body = request.body_for(self.instance(rank), self._catalog.pins[rank], edits)
        message = self._engines.request(rank, upstream.method, upstream.target, headers, body, request.credentials)
        return await self._engines.call(
            rank, message, request.api, streamed, is_prefill, self._on_comment if streamed else None
        )

    async def _call(self, rank: RankId, edits: Edits, streamed: bool, is_prefill: bool = False) -> EngineResponse:
        if (edits_for := self._upstream.edits_for) is not None:
            try:
                edits = handoff.merged(edits_for(self.instance(rank)), edits)
            except NotContinuable as why:
                raise LegFailure(rank, "unsupported", str(why)) from None
        request, reply = self._request, await self._send(rank, edits, streamed, is_prefill)
        self._replies.append(reply)
        if reply.error_status():
            if failure := reply.as_failure():
                raise failure
        elif request.api.generates:
            if reply.complete and reply.was_cut_short():
                raise LegFailure(reply.rank, "broken", "the engine's reply ended early")
            if request.api.is_aborted(reply.held()):
                raise LegFailure(reply.rank, "aborted", "the engine aborted the request", reply)
        return reply

    def _start(self, leg: Coroutine[Any, Any, EngineResponse]) -> "asyncio.Task[EngineResponse]":
        task = asyncio.create_task(leg)
        # A leg that fails after the other has settled the attempt is of no further interest.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._tasks.append(task)
        return task


async def _both(prefill: "asyncio.Task[EngineResponse]", decode: "asyncio.Task[EngineResponse]") -> EngineResponse:
    """Each half waits for the other, so the first to fail ends the attempt."""
    await asyncio.wait([prefill, decode], return_when=asyncio.FIRST_COMPLETED)
    if not decode.done() and prefill.result().error_status():
        return prefill.result()
    return await decode
