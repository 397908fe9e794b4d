"""The one call to an engine that a gateway makes for a request."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple
from urllib.parse import urlsplit

from coordinator.core.fleet import Instance, RankId
from coordinator.ext_proc.endpoints import Endpoints
from coordinator.ext_proc.exchange import GatewayExchange
from coordinator.ext_proc.fallbacks import fallback_ranks
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.legs import Legs
from coordinator.proxy.http import sse
from coordinator.routing.conductor_client import Lease
from engine_adapters.apis.fields import Edits

_NO_REPLY_STATUSES = (502, 503, 504)


class GatewayCall(NamedTuple):
    """What sending one request through a gateway takes, beyond what the proxy's own calls do."""

    exchange: GatewayExchange
    lease: Lease
    endpoints: Endpoints
    fallbacks: int
    on_moved: Callable[[RankId], None]
    """Is told of a rank that has answered in place of the chosen one."""


class GatewayLegs(Legs):
    """Names the endpoints to the gateway, where the proxy would open a connection."""

    call: GatewayCall

    async def _send(self, rank: RankId, edits: Edits, streamed: bool, is_prefill: bool) -> EngineResponse:
        request, exchange, instance = self._request, self.call.exchange, self.instance(rank)
        offered = await self._endpoints_to_offer(rank)
        body = request.body_for(instance, self._catalog.pins[rank], edits)
        target = urlsplit(instance.url).path.rstrip("/").encode() + self._upstream.target
        headers = b":path: %b\r\n%bx-request-id: %b\r\n" % (target, self._upstream.headers, self._request_id.encode())
        headers += self._engines.pool(rank).key_header + self._engines.added_headers(rank, body, request.credentials)

        reply = self._engines.expect(rank, request.api, streamed)
        reply.on_comment = self._on_comment if streamed else None
        reply.may_move = len(offered) > 1
        exchange.on_served = lambda endpoint: self._served(reply, offered.get(endpoint) or self._rank_at(endpoint))
        try:
            exchange.send_on(list(offered), headers, body.content, reply)
            await reply.wait_ready()
            # Engines write their errors as JSON, and gateways as text.
            if reply.status in _NO_REPLY_STATUSES and not sse.json_object(reply.held()):
                raise LegFailure(reply.rank, "broken", f"the gateway got no reply from the engine ({reply.status})")
        except BaseException:
            self._engines.close(reply)
            raise
        return reply

    async def _endpoints_to_offer(self, rank: RankId) -> dict[str, RankId]:
        endpoints, lease = self.call.endpoints, self.call.lease
        others = fallback_ranks(
            self._catalog, self._request, lease.request, lease.placement, self._api_key_of, lease.number
        )
        fallbacks = list(islice(others, self.call.fallbacks))
        if (first := await endpoints.of(self.instance(rank))) is None:
            raise LegFailure(rank, "refused", "the instance's host name has no address")
        offered = {first: rank}
        for other in fallbacks:
            if (endpoint := await endpoints.of(self.instance(other))) is not None:
                offered.setdefault(endpoint, other)
        return offered

    def _api_key_of(self, instance: Instance) -> str | None:
        return self._engines.pool((instance.id, 0)).access.api_key

    def _rank_at(self, endpoint: str) -> RankId | None:
        """For a gateway that chose by itself, as one does that has not yet heard of the endpoints that we named."""
        pin = self._catalog.pins[self.call.lease.placement.rank]
        for instance in self._catalog.by_model[self._request.model]:
            if self.call.endpoints.last_known(instance) == endpoint:
                return instance.id, next(
                    (each for each in instance.ranks if each.pin == pin), instance.ranks[0]
                ).dp_rank
        return None

    def _served(self, reply: EngineResponse, rank: RankId | None) -> None:
        reply.may_move = rank is None
        if rank is not None and rank != reply.rank:
            self._engines.unreachable(reply.rank)
            reply.rank = rank
            self.call.on_moved(rank)
