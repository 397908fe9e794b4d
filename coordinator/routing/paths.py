"""The paths that are routed. Everything else, the engines' administrative routes included, is refused."""

import re
from collections.abc import Mapping
from typing import Any

from coordinator.core.errors import RoutingError
from engine_adapters.profile import Route

GENERATION: dict[str, Route] = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/generate": "generate",
}

FORMS = frozenset({"/v1/audio/transcriptions", "/v1/audio/translations"})
"""The only routes whose body need not be JSON."""

COMPUTING = FORMS | frozenset(
    {
        "/v1/embeddings",
        "/v2/embed",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/score",
        "/v1/score",
        "/pooling",
        "/classify",
        "/v1/classify",
        "/encode",
    }
)
"""Passed through by load, and counted as prefill work in proportion to their size."""

TOKENIZING = frozenset({"/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens"})
"""Passed through by load. They use no accelerator, so they never wait in the queue."""

POSTED = frozenset(GENERATION) | COMPUTING | TOKENIZING

_ROUTE_BY_FIELD: dict[str, Route] = {
    "prompt": "completions",
    "messages": "chat",
    "input": "responses",
    "text": "generate",
    "input_ids": "generate",
}

stored_response = re.compile(r"/v1/responses/([\w-]{1,200})(/cancel|/input_items)?", re.ASCII).fullmatch


def evident_route(fields: Mapping[str, Any]) -> Route:
    """The API that a body is written for, where no path says. Raises RoutingError."""
    route = next((route for name, route in _ROUTE_BY_FIELD.items() if name in fields), None)
    if route is None:
        raise RoutingError("invalid_request", 'the body must have "prompt", "messages", "input", "text" or "input_ids"')
    return "messages" if route == "chat" and "system" in fields else route
