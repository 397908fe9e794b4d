"""A client's HTTP request as it is passed on to engines."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from coordinator.core.content import BYTES_PER_TOKEN
from coordinator.core.fleet import Instance
from coordinator.proxy.errors import ApiError
from coordinator.proxy.http.client import HOP_HEADERS
from coordinator.proxy.http.exchange import Exchange
from coordinator.routing import paths
from coordinator.routing.body import JsonBody
from coordinator.routing.request import RouteRequest, join_team
from coordinator.routing.router import RoutingCore
from engine_adapters.apis.engine_edits import ROUTER_ONLY_HEADERS
from engine_adapters.apis.fields import Edits, is_true
from engine_adapters.profile import PRIORITY_HEADER

MAX_MEDIA_TOKENS = 4096
FORM_END_BYTES = 128 << 10
"""A form's fields are looked for within this much of either end. Between them is its file."""

_NOT_FORWARDED = HOP_HEADERS | {b"host", b"accept-encoding", b"expect", b"http2-settings"}
_NOT_FORWARDED_OR_PRIORITY = _NOT_FORWARDED | {PRIORITY_HEADER}
_DESCRIBING = ("/health", "/v1/models")
_CREDENTIALS = (b"authorization", b"x-api-key")


@dataclass(slots=True)
class UpstreamRequest:
    """A request with the method, target and headers that its engines receive."""

    request: RouteRequest
    method: bytes
    target: bytes
    headers: bytes
    edits_for: Callable[[Instance], Edits] | None = None
    """Completes the body of a continuation for the instance that is to get it. Raises NotContinuable."""


async def read_exchange(exchange: Exchange, core: RoutingCore) -> UpstreamRequest:
    """Raises ApiError or RoutingError."""
    request = await _route_request(exchange, core)
    lines = []
    dropped = _NOT_FORWARDED if core.config.scheduler.client_priority else _NOT_FORWARDED_OR_PRIORITY
    for pair in exchange.headers:
        if pair[0] in _CREDENTIALS:
            request.credentials += b"%b: %b\r\n" % pair if not core.keys.are_checked else b""
        elif pair[0] not in dropped and not pair[0].startswith(ROUTER_ONLY_HEADERS):
            lines.append(b"%b: %b\r\n" % pair)
    return UpstreamRequest(request, exchange.method, exchange.target, b"".join(lines))


async def _route_request(exchange: Exchange, core: RoutingCore) -> RouteRequest:
    path = exchange.path
    if path in paths.POSTED:
        if exchange.method != b"POST":
            if exchange.header(b"sec-websocket-key") is not None:
                # At this status, Codex falls back to HTTP at once.
                raise ApiError(426, "websocket_not_supported", f"WebSockets are not supported; POST to {path}")
            raise ApiError.wrong_method(path, "POST")
        if (encoding := exchange.header(b"content-encoding")) and encoding.lower() != b"identity":
            name = encoding[:40].decode("latin-1")
            raise ApiError(
                415, "unsupported_encoding", f"engines take no Content-Encoding {name!r}; send the body as it is"
            )
        if path in paths.FORMS and exchange.header(b"content-type", b"").lower().startswith(b"multipart/"):
            return _form_request(exchange, core)
        return core.read_posted(path, await core.parse_in_turns(exchange.body), exchange.key)
    if (found := paths.stored_response(path)) and exchange.method in (b"GET", b"POST", b"DELETE"):
        request = core.read_stored(found[1], exchange.body, exchange.key)
        request.streamed = b"stream=true" in exchange.target
        return request
    if path in _DESCRIBING:
        raise ApiError.wrong_method(path, "GET, HEAD")
    raise ApiError(404, "not_found", f"there is no route {path[:200]!r}{_base_url_hint(path)}")


def _base_url_hint(path: str) -> str:
    """OpenAI's clients want /v1 in their base URL, and Anthropic's do not."""
    for meant, advice in ((f"/v1{path}", "add /v1 to"), (path.removeprefix("/v1"), "take /v1 off")):
        if meant in paths.POSTED or meant in _DESCRIBING:
            return f"; for {meant}, {advice} the client's base URL"
    return ""


def _form_request(exchange: Exchange, core: RoutingCore) -> RouteRequest:
    form = exchange.body
    model, adapter = core.catalog.resolve(_form_field(form, b"model"))
    is_tenants = exchange.key is not None and exchange.key.cache_salt is not None
    if is_tenants and any(instance.prefix_caching for instance in core.catalog.by_model[model]):
        message = f"a form cannot carry this key's cache_salt, and the engine of model {model!r} caches prompts"
        raise ApiError(400, "unsupported_request", message)
    request = RouteRequest("other", JsonBody(form, {}), model, adapter)
    if exchange.key is not None:
        join_team(request, exchange.key)
    request.prompt_tokens = min(len(form) // BYTES_PER_TOKEN, MAX_MEDIA_TOKENS)
    request.streamed = is_true(_form_field(form, b"stream"))
    return request


def _form_field(form: bytes, name: bytes) -> str | None:
    if len(form) > 2 * FORM_END_BYTES:
        form = form[:FORM_END_BYTES] + form[-FORM_END_BYTES:]
    found = re.search(rb'; ?name="?%b"?\r\n(?:[^\r\n]+\r\n){0,4}\r\n([^\r\n]{1,256})\r\n' % name, form)
    return found[1].decode(errors="replace") if found else None
