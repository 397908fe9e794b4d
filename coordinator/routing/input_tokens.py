"""Counts the prompt of a /v1/responses request, for a route that the engines do not have."""

from coordinator.routing.request import RouteRequest
from coordinator.routing.router import RoutingCore


class NotCounted(Exception):
    """Says why we do not know every token of a prompt."""


async def count_input_tokens(core: RoutingCore, asked: RouteRequest) -> int:
    """Raises NotCounted."""
    if asked.response_id is not None:
        raise NotCounted("only its engine knows the prompt of a previous response")
    request = RouteRequest("responses", asked.body, asked.model, asked.adapter)
    problem = await core.tokenize(request, remember=False)
    if not (prompts := (request.prompts or {}).values()):
        raise NotCounted(str(problem or "no instance is serving"))
    if not all(prompt.complete for prompt in prompts):
        raise NotCounted("only an engine knows how many tokens its media take")
    return max(prompt.tokens for prompt in prompts)
