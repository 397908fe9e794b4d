"""Counts the prompt of a /v1/responses request, for a route that the engines do not have."""

from coordinator.routing.request import RouteRequest
from coordinator.routing.router import RoutingCore


async def count_input_tokens(core: RoutingCore, asked: RouteRequest) -> int | None:
    """None unless we know every one of its tokens."""
    request = RouteRequest("responses", asked.body, asked.model, asked.adapter, response_id=asked.response_id)
    await core.tokenize(request, remember=False)
    prompts = (request.prompts or {}).values()
    return max(prompt.tokens for prompt in prompts) if prompts and all(each.complete for each in prompts) else None
