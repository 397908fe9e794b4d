"""Sends the doctor's probes, with the same pins, keys and hand-offs as real requests."""

import asyncio
import secrets

from coordinator.ipc.front_end import Probe, Probed
from coordinator.proxy.errors import ApiError
from coordinator.proxy.forwarding.engine_response import EngineResponse, LegFailure
from coordinator.proxy.forwarding.legs import Legs
from coordinator.proxy.http import sse
from coordinator.proxy.job import job_of_body
from coordinator.proxy.shared import Shared
from coordinator.routing.body import JsonBody
from engine_adapters import reply_fields


async def probe(shared: Shared, request: Probe) -> Probed:
    try:
        if any(rank not in shared.catalog.pins for rank in (request.rank, request.decode_rank) if rank):
            return Probed(request.id, "the rank has left the fleet")
        body = JsonBody.parse(request.body, shared.config.listen.max_json_depth)
        job = job_of_body("completions", body, shared.catalog, None, shared.config)
        job.target, job.headers = b"/v1/completions", b"content-type: application/json\r\n"
        with Legs(shared, job, f"doctor{secrets.token_hex(8)}") as legs:
            async with asyncio.timeout(request.timeout_seconds):
                reply = await legs.open(request.rank, request.decode_rank)
            if reply.error_status():
                return Probed(request.id, _refusal(reply))
            return Probed(request.id, None, await legs.cached_tokens(reply.held()), legs.handed_over)
    except LegFailure as failure:
        return Probed(request.id, _refusal(failure.reply) if failure.reply else f"{failure.rank[0]}: {failure.detail}")
    except TimeoutError:
        return Probed(request.id, f"no answer came in {request.timeout_seconds:g} s")
    except ApiError as error:
        return Probed(request.id, error.message)


def _refusal(reply: EngineResponse) -> str:
    """The prompt is ours, so the engine's words can be shown."""
    said = reply_fields.error_message(sse.json_object(reply.held()))[:300]
    return f"{reply.rank[0]} answered {reply.error_status()}" + (f": {said}" if said else "")
