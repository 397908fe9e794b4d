"""Sends the doctor's probes, with the same pins, keys and hand-offs as real requests."""

import asyncio
import secrets

from coordinator.core.errors import RoutingError
from coordinator.ipc.front_end import Probe, Probed
from coordinator.proxy.forwarding.callbacks import Callbacks
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.engines import Engines
from coordinator.proxy.forwarding.legs import Legs
from coordinator.proxy.http import sse
from coordinator.proxy.upstream import UpstreamRequest
from coordinator.routing.router import RoutingCore
from engine_adapters.apis import error_events


async def probe(core: RoutingCore, engines: Engines, callbacks: Callbacks, request: Probe) -> Probed:
    try:
        if any(rank not in core.catalog.pins for rank in (request.rank, request.decode_rank) if rank):
            return Probed(request.id, "the rank has left the fleet")
        completion = core.read("completions", core.parse(request.body))
        upstream = UpstreamRequest(completion, b"POST", b"/v1/completions", b"content-type: application/json\r\n")
        with Legs(core.catalog, engines, callbacks, upstream, f"doctor{secrets.token_hex(8)}") as legs:
            async with asyncio.timeout(request.timeout_seconds):
                reply = await legs.open(request.rank, request.decode_rank)
            if reply.error_status():
                return Probed(request.id, _refusal(reply))
            return Probed(request.id, None, await legs.cached_tokens(reply.rank, reply.held()), legs.handed_over)
    except LegFailure as failure:
        return Probed(request.id, _refusal(failure.reply) if failure.reply else f"{failure.rank[0]}: {failure.detail}")
    except TimeoutError:
        return Probed(request.id, f"no answer came in {request.timeout_seconds:g} s")
    except RoutingError as error:
        return Probed(request.id, error.message)


def _refusal(reply: EngineResponse) -> str:
    """The prompt is ours, so the engine's words can be shown."""
    said = error_events.message(sse.json_object(reply.held()))[:300]
    return f"{reply.rank[0]} answered {reply.error_status()}" + (f": {said}" if said else "")
