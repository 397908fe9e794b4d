"""The paths that are routed. Everything else, the engines' administrative routes included, is refused."""

import re
from collections.abc import Mapping
from typing import Any

from coordinator.core.errors import RoutingError
from engine_adapters.apis import API_BY_PATH, api_of_body
from engine_adapters.profile import Route

GENERATION: dict[str, Route] = {path: api.route for path, api in API_BY_PATH.items()}

FORMS = frozenset({"/v1/audio/transcriptions", "/v1/audio/translations"})
"""The only routes whose body need not be JSON."""

INPUT_TOKENS, COMPACT = "/v1/responses/input_tokens", "/v1/responses/compact"
BESIDE_RESPONSES = frozenset({INPUT_TOKENS, COMPACT})
"""They take a body like that of /v1/responses. An engine may well lack them."""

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
        COMPACT,
    }
)
"""Passed through by load, and counted as prefill work in proportion to their size."""

TOKENIZING = frozenset(
    {"/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens", INPUT_TOKENS}
)
"""Passed through by load. They use no accelerator, so they never wait in the queue."""

CHARGED = frozenset(GENERATION) | COMPUTING
"""The requests that have usage, and count against a team's tokens and open requests."""

POSTED = CHARGED | TOKENIZING

stored_response = re.compile(r"/v1/responses/([\w-]{1,200})(/cancel|/input_items)?", re.ASCII).fullmatch


def evident_route(fields: Mapping[str, Any]) -> Route:
    """The API that a body is written for, where no path says. Raises RoutingError."""
    if (api := api_of_body(fields)) is None:
        raise RoutingError("invalid_request", 'the body must have "prompt", "messages", "input", "text" or "input_ids"')
    return api.route
