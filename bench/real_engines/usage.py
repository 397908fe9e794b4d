"""Our usage counts are the engine's own, on every route, and for streams that ask for none."""

import uuid

from bench.real_engines.client import Json, Reply, new_text, request_body, streamed
from bench.real_engines.engines import CHAT, COMPLETIONS
from bench.real_engines.fleet import Serving, Setup, require

OUTPUT_TOKENS = 6


def _charged(serving: Serving, route: str, body: Json) -> tuple[Reply, tuple[int, int, int]]:
    request_id = uuid.uuid4().hex
    reply = serving.ask(route, body, {"x-request-id": request_id})
    record = serving.admin("GET", f"/requests/{request_id}")
    require(not record["estimated"], f"{route}: {record['estimated']} were estimated")
    return reply, (record["prompt_tokens"], record["cached_tokens"], record["output_tokens"])


def check_usage(setup: Setup) -> str:
    """Each request's record has the counts that the engine gives to a client that asks for them."""
    serving, requests = setup.serving, 0
    for route in setup.routes:
        body = request_body(route, new_text(100), max_tokens=OUTPUT_TOKENS)
        for each in (body, streamed(route, body)):
            reply, ours = _charged(serving, route, each)
            output = reply.usage.get("completion_tokens") or reply.usage.get("output_tokens")
            told = (reply.prompt_tokens, reply.reported_tokens, output)
            require(ours == told, f"{route}: we counted {ours}, and the engine {told}")
            requests += 1
        if route in (COMPLETIONS, CHAT):
            reply, ours = _charged(serving, route, body | {"stream": True})
            require(not reply.usage, f"{route}: a client that asked for no usage got some: {reply}")
            require(ours == told, f"{route}: with no usage asked for we counted {ours}, and the engine {told}")
            requests += 1
    return f"prompt, cached and output tokens equal the engine's in {requests} requests on {len(setup.routes)} routes"
