"""On every route, what we predict of a real engine's cache must be what the engine does."""

import time
from dataclasses import dataclass

from bench.real_engines.client import Json, Reply, after_tool_call, new_text, request_body, send, streamed, with_tools
from bench.real_engines.engines import BLOCK_SIZE, COMPLETIONS
from bench.real_engines.fleet import EVENT_SECONDS, Serving, Setup, require, serve

PROMPT_TOKENS = 3 * BLOCK_SIZE
PROBE_TOKENS = BLOCK_SIZE // 2
"""SGLang's health probes can add a few tokens to its counters."""
COUNTER_LAG_SECONDS = 5.0
"""SGLang counts a prefill after it has sent the reply."""
TENANTS = [{"name": name, "key": f"key-{name}", "cache_salt": f"salt-{name}"} for name in ("red", "blue")]


@dataclass(frozen=True)
class Counted:
    """A reply, and the prompt tokens that each rank computed for it by the engines' own counters."""

    reply: Reply
    computed_tokens: dict[tuple[str, int], int]


def ask_and_count(serving: Serving, route: str, body: Json, headers: dict[str, str] | None = None) -> Counted:
    ranks = [(engine, rank) for engine in serving.engines for rank in range(engine.dp_size)]
    time.sleep(EVENT_SECONDS)
    before = [engine.computed_tokens(rank) for engine, rank in ranks]
    reply = serving.ask(route, body, headers)
    deadline = time.monotonic() + COUNTER_LAG_SECONDS
    while True:
        computed = {
            (engine.id, rank): engine.computed_tokens(rank) - earlier
            for (engine, rank), earlier in zip(ranks, before, strict=True)
        }
        if sum(computed.values()) >= reply.prompt_tokens - reply.predicted_tokens or time.monotonic() > deadline:
            return Counted(reply, computed)
        time.sleep(EVENT_SECONDS)


def ask_as_predicted(serving: Serving, route: str, body: Json, headers: dict[str, str] | None = None) -> Reply:
    """Requires that the rank that we name computed the tokens that we predicted it would, and no other rank any."""
    counted = ask_and_count(serving, route, body, headers)
    reply = counted.reply
    for rank, computed in counted.computed_tokens.items():
        expected = reply.prompt_tokens - reply.predicted_tokens if rank == (reply.instance, reply.rank) else 0
        require(abs(computed - expected) <= PROBE_TOKENS, f"{rank} did not compute {expected} tokens: {counted}")
    # Behind a hand-off the usage is the decode instance's, which may count what it received as cached.
    if len(serving.engines) == 1:
        require(reply.predicted_tokens == reply.reported_tokens, f"a wrong prediction: {reply}")
    return reply


def require_full_hit(reply: Reply) -> None:
    require(reply.prompt_tokens - reply.predicted_tokens <= BLOCK_SIZE, f"a repeat did not hit in full: {reply}")


def check_predictions(setup: Setup) -> str:
    """With tools in the prompt, our own ids predict the cached tokens of a turn, the next and a repeat."""
    serving = setup.serving
    cached = []
    for route in setup.pinned_routes:
        first = with_tools(route, request_body(route, new_text(PROMPT_TOKENS)))
        second = after_tool_call(route, first)
        ask_as_predicted(serving, route, first)
        follow_up = ask_as_predicted(serving, route, streamed(route, second))
        require(follow_up.predicted_tokens >= 2 * BLOCK_SIZE, f"a follow-up missed: {follow_up}")
        repeat = ask_as_predicted(serving, route, second)
        require_full_hit(repeat)
        cached.append(f"{route} {repeat.predicted_tokens} of {repeat.prompt_tokens}")
    require(not serving.metric("kv_coordinator_fallbacks_total"), "some requests were not routed by our own ids")
    return f"every prediction was right; a repeat had cached: {', '.join(cached)}"


def check_pinning(setup: Setup) -> str:
    """The rank that we name does the work; on a route that cannot be pinned, we promise no hit."""
    # The default policy may rightly give every new prompt to one idle rank. This one takes idle ranks in turn.
    with serve(*setup.engines, scheduler={"policy": "kv_cache_affinity"}) as serving:
        return _check_pinning(setup, serving)


def _check_pinning(setup: Setup, serving: Serving) -> str:
    for route in setup.pinned_routes:
        used: set[int] = set()
        for _ in range(8):
            body = request_body(route, new_text(2 * BLOCK_SIZE))
            reply = ask_as_predicted(serving, route, body)
            # An engine that ignored the pin and took its ranks in turn would miss now.
            require_full_hit(ask_as_predicted(serving, route, body))
            used |= {reply.rank} if reply.instance == setup.engines[0].id else set()
            if len(used) == 2:
                break
        require(len(used) == 2, f"{route}: eight new prompts went to the ranks {used}")
    unpinned = [route for route in setup.routes if route not in setup.pinned_routes]
    for route in unpinned:
        body = request_body(route, new_text(PROMPT_TOKENS))
        repeat = [serving.ask(route, body) for _ in range(2)][-1]
        require(repeat.headers["x-kv-reason"] != "cache_hit", f"a hit is promised without a pin: {repeat}")
    exception = f"; no hit is promised on {', '.join(unpinned)}" if unpinned else ""
    return f"both ranks did just what we sent them on {len(setup.pinned_routes)} routes{exception}"


def check_eviction(setup: Setup) -> str:
    """Once an engine has evicted a prompt, we predict no hit for it, and the engine finds none."""
    serving, engine = setup.serving, setup.engines[0]
    bodies = {route: request_body(route, new_text(PROMPT_TOKENS)) for route in setup.pinned_routes}
    for route, body in bodies.items():
        serving.ask(route, body)
        require_full_hit(ask_as_predicted(serving, route, body))
    flood_tokens = 0
    while not all(_is_cold(serving, body) for body in bodies.values()):
        require(flood_tokens < 3 * engine.cache_tokens * engine.dp_size, f"still cached after {flood_tokens} tokens")
        flood_tokens += serving.ask(COMPLETIONS, request_body(COMPLETIONS, new_text(480))).prompt_tokens
    for route, body in bodies.items():
        reply = ask_as_predicted(serving, route, body)
        require(reply.predicted_tokens == 0, f"a hit after eviction: {reply}")
    return f"after {flood_tokens} other tokens, the prompts of {len(bodies)} routes were predicted and found cold"


def _is_cold(serving: Serving, body: Json) -> bool:
    """The candidates also show no hit while events are awaited or when tokenizing failed, but the reason differs."""
    return serving.admin("POST", "/explain", body)["reason"] == "cold"


def check_tenants(setup: Setup) -> str:
    """A key with a salt hits its own prompts and never another key's, or the route is refused with the reason."""
    red, blue = ({"authorization": f"Bearer {tenant['key']}"} for tenant in TENANTS)
    refused = []
    with serve(*setup.engines, api_keys=TENANTS) as serving:
        for route in setup.routes:
            body = request_body(route, new_text(PROMPT_TOKENS))
            first = send(serving.url, route, body, red)
            if first.status == 400 and "cache_salt" in str(first.documents):
                refused.append(route)
                continue
            require(first.succeeded, f"a request failed: {first}")
            other = ask_and_count(serving, route, streamed(route, body), blue)
            computed = sum(other.computed_tokens.values())
            require(computed >= other.reply.prompt_tokens, f"one tenant hit another's prompt: {other}")
            if route in setup.pinned_routes:
                require_full_hit(ask_as_predicted(serving, route, body, red))
    exception = f"; refused with the reason: {', '.join(refused)}" if refused else ""
    return f"kept apart on {len(setup.routes) - len(refused)} routes{exception}"
